"""What a script imports where it needs it. Data goes in and data comes out: none of these imports a script."""
