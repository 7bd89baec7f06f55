"""What a flag or a model can ask for beyond the paper: chat, LoRA, other scorers, labelling by hand."""
