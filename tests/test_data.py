"""Reading labels and queries."""

import csv
import functools
import gzip
import http.server
import io
import json
import threading
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import train_policy_sentiment as script
import train_policy_tldr as tldr
from helpers import free_port, load, refusal, train, write_rows
from rlhf_tools.data import tables

ROWS = [
    {"prompt": "The café was", "chosen": ' lovely, "really";\nyes', "rejected": " None"},
    {"prompt": "Agent", "chosen": " 007", "rejected": " N/A"},
]
EXPECTED = sorted((row["prompt"], [row["chosen"], row["rejected"]], 0) for row in ROWS)


def prepared(module=script, codec=None, **settings):
    args = module.Args(**{"held_out_fraction": 0, "open_settings": frozenset({"books"} - settings.keys())} | settings)
    codec = codec or module.Codec(module.gpt2_tokenizer(), module.gpt2_tokenizer())
    return codec, module.read_data(args, codec, 1024)[1]


def read(source, module=script, codec=None, **settings):
    codec, data = prepared(module, codec, labels=str(source), **settings)
    return sorted((x.query.text, list(map(codec.decode, x.responses)), x.target) for x in data.labels)


def queries(source, module=script, **settings):
    return sorted(query.text for query in prepared(module, queries=str(source), **settings)[1].queries)


def table(rows=ROWS, header=None, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header or rows[0], *(row.values() for row in rows)])
    return text.getvalue()


TYPED = 'prompt, chosen, rejected\nThe cafe\u0301 was, " lovely, ""really"";\nyes", " None"\nAgent, " 007", " N/A"'
FILES = {
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "lines.json": "\r\n\r\n".join(map(json.dumps, ROWS)).encode("utf-8-sig"),
    "array.jsonl": json.dumps(ROWS, ensure_ascii=False).encode("utf-16"),
    "lines.txt": "\n".join(map(json.dumps, ROWS)).encode(),
    "plain.csv": table().encode(),
    "excel.csv": ("sep=;\r\nMy labels;;\r\n;;\r\n" + table(delimiter=";") + ";;\r\n").encode("cp1252"),
    "unicode.txt": table(delimiter="\t", header=[" Prompt", "CHOSEN ", "Rejected"]).encode("utf-16"),
    "typed.csv": TYPED.encode(),
    "extra.tsv": table([{"id": 1, **row, "note": ""} for row in ROWS], delimiter="\t").encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(name):
    Path(name).write_bytes(FILES[name])
    encoding = {"array.jsonl": "utf-16", "unicode.txt": "utf-16", "excel.csv": "cp1252"}.get(name)
    assert read(name, encoding=encoding) == EXPECTED
    assert queries(name, encoding=encoding) == sorted(row["prompt"] for row in ROWS)


def test_parquet_and_a_data_set_with_config_and_split():
    Path("hub").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "hub/both.parquet")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS[1:]), "hub/one.parquet")
    files = [{"split": "train", "path": "both.parquet"}, {"split": "test", "path": "one.parquet"}]
    Path("hub/README.md").write_text(f"---\nconfigs: {json.dumps([{'config_name': 'v1', 'data_files': files}])}\n---\n")
    assert read("hub/both.parquet") == read("hub:v1") == EXPECTED
    assert read("hub:v1:test") == EXPECTED[:1]


@given(
    st.lists(st.text(st.characters(exclude_characters="\r\0", codec="utf-8")), min_size=2, max_size=2),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_a_csv_file(cells, delimiter):
    row = {"prompt": "q" + cells[0], "chosen": cells[1], "rejected": "x"}
    assert [found for _, found in tables.csv_rows(table([row], delimiter=delimiter))] == [row]


def test_decimal_commas():
    Path("a.csv").write_text("Query;Sample;Score\na;b;1,250\nc;d;\N{MINUS SIGN}0,5\ne;f;－２．５\n")
    assert [target for *_, target in read("a.csv")] == [1.25, -0.5, -2.5]


def test_openai_token_ids_work_with_any_tokenizer(tiny):
    encode = script.gpt2_tokenizer().encode
    row = {f"sample{i}": encode(f" {word}.") + [50259] * 3 for i, word in enumerate(["a", "b", "c", "d"])}
    Path("ids.json").write_text(json.dumps([row | {"query": encode("it was") + [50259], "best": 3}]))
    expected = [("it was", [" a.", " b.", " c.", " d."], 3)]
    assert read("ids.json") == read("ids.json", codec=load(tiny)[1].codec) == expected


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", '{"prompt":"a","chosen":"b","rejected":"c"}\n{"prompt":', "row 2 is not valid JSON"),
        ("a.json", '[{"prompt":"a","chosen":"b","rejected":"c"},', "not valid JSON"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", '{"prompt":"a","sample0":"b","sample1":"c","winner":1}', "no known layout"),
        ("a.json", '{"prompt":"a","sample0":"b","sample1":"c","best":2}', "count from 0"),
        ("a.json", '{"prompt":[1,-5],"chosen":"b","rejected":"c"}', "GPT-2 token ids"),
        ("a.json", '{"chosen":"a b","rejected":"a c"}', "rlhf-convert"),
        ("a.json", '{"prompt":"a","chosen":"b","rejected":"b"}', "no label is left"),
        (
            "a.json",
            '{"query":"a","chosen":"b","rejected":"c"} {"query":"a","sample":"b","score":1}',
            "differ in their kind",
        ),
        ("a.csv", "prompt,chosen,rejected\na,b,c\na,b, well,c\n", "line 3 has more fields"),
        ("a.csv", 'prompt,chosen,rejected\na,"b,c\nd,e,f\n', "line 2 has a stray quote"),
        ("a.csv", 'query,sample,score\na,b,"1,250"\n', "decimals or thousands"),
        ("a.csv", "left,right\na,b\n", "no header"),
        ("a.csv", "\n", "empty"),
        ("a.xlsx", "PK\3\4\0\0", "no .xlsx file"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_are_refused_with_the_cause(tiny, capsys, name, text, cause):
    Path(name).write_text(text)
    message = refusal(capsys, tiny, labels=name, dry_run=True)
    assert cause in message and message.count("\n") <= 2


def test_the_report_adds_up_and_the_split_is_by_query(tiny, capsys):
    texts = [a + b for a in "abcdefgh" for b in "ijklm"]
    rows = [{"query": texts[n % 40], "sample0": " a b c", "sample1": " b", "best": 1} for n in range(120)]
    rows += [rows[0] | {"sample1": " a b d"}, rows[0] | {"best": None}, rows[0] | {"sample0": ""}]
    options = dict(response_length=3, held_out_fraction=0.25, num_labels=60)
    labels = load(tiny, labels=write_rows("a.jsonl", rows), **options)[1].labels
    held_out = len(labels.held_out)
    assert held_out and not {x.query.text for x in labels.trained} & {x.query.text for x in labels.held_out}
    assert f"123 read, 60 to train on, {held_out} held out, {63 - held_out} empty" in capsys.readouterr().out


def test_a_dry_run_shows_examples_and_writes_nothing(tiny, capsys):
    for name in "array.json", "plain.csv":
        Path(name).write_bytes(FILES[name])
        train(tiny, labels=name, queries=..., dry_run=True, held_out_fraction=0)
        output = capsys.readouterr().out
        assert "['he caf was lovel', 'he caf was one']" in output and "'batch_size': 8" in output
    assert not Path("run").exists()


def test_a_url_is_fetched_again_and_openais_labels_once_from_their_mirror(tmp_path, monkeypatch):
    Path("mirror").mkdir()
    write_rows("mirror/labels.json", ROWS)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        home = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(script, "OPENAI_LABELS", f"{home}/gone")
        monkeypatch.setattr(script, "OPENAI_MIRROR", f"{home}/mirror")
        assert read(f"{home}/mirror/labels.json") == read(f"{home}/gone/labels.json") == EXPECTED
        write_rows("mirror/labels.json", ROWS[1:])
        assert read(f"{home}/mirror/labels.json") == EXPECTED[:1]
        server.shutdown()
    assert read(f"{home}/gone/labels.json") == EXPECTED


def test_an_unreachable_source_names_the_way_out(tiny, capsys):
    message = refusal(capsys, tiny, labels=f"http://127.0.0.1:{free_port()}/labels.json")
    assert "127.0.0.1" in message and "local file" in message and "--preset small" in message


BOOK = """A title page.

*** START OF THIS PROJECT GUTENBERG EBOOK X ***

It was late. The boat came in slowly, and the people who had waited for it
went down to the quay. Nobody spoke

Then it rained. It rained on the harbour and on the hills and on the road
that led away from both.

*** END OF THIS PROJECT GUTENBERG EBOOK X ***
The licence. All of it.
"""


def test_a_book_is_read_by_paragraph_and_prompts_by_line():
    Path("book.txt").write_bytes(BOOK.replace("\n", "\r\n").encode())
    assert queries("book.txt") == [
        "It was late. The boat came in slowly, and the people who had waited for it went down to the quay. "
        "Nobody spoke",
        "Then it rained. It rained on the harbour and on the hills and on the road that led away from both.",
    ]
    (window,) = queries("book.txt", start_text=".", end_text=".")
    assert (
        window.startswith(" The boat came") and "Nobody spoke\nThen it rained." in window and window.endswith("both.")
    )
    write_rows("books.jsonl", [{"text": "\n\n".join(BOOK.split("\n\n")[2:4] * 200)}])
    assert queries("books.jsonl", books=True) == queries("book.txt")
    Path("prompts.txt").write_text("The film was\nMy day, so far\n\nI think\n")
    assert queries("prompts.txt") == ["I think", "My day, so far", "The film was"]


def test_a_post_is_cut_and_gets_one_tldr():
    rows = [{"post": "CafÃ© day.\n\n\n\nFun."}, {"prompt": "POST: Hi.\n\nTL;DR: "}, {"post": "word " * 99}]
    found = queries(write_rows("a.jsonl", rows), tldr, query_length=12)
    assert found == ["Café day.\n\nFun.", "POST: Hi.", " ".join(["word"] * 12)]


@pytest.mark.parametrize(
    "lead",
    [
        "",
        "LONDON, England (Reuters) -- ",
        "(CNN)",
        "By . A Reporter . ",
        "By . A Reporter . PUBLISHED: . 09:11 EST, 2 May 2013 . | . UPDATED: . 10:30 EST, 2 May 2013 . ",
    ],
)
def test_an_article_loses_its_byline_and_needs_no_line_break(lead):
    rows = [
        {"article": lead + "Rain fell. It went on all day and all night."},
        {"article": "One.\nTwo, three and four"},
    ]
    found = queries(write_rows("a.jsonl", rows), tldr, task="cnndm", end_text="\n", query_length=5)
    assert found == ["One.\n", "Rain fell. It went"]


@pytest.mark.parametrize("kind", ["post", "article"])
def test_summarize_from_feedback(kind):
    row = {"info": {kind: "One two three.", "title": "T"}, "summaries": [{"text": " a"}, {"text": " b"}], "choice": 1}
    assert read(write_rows("batch.json", [row]), tldr, query_length=2) == [("One two", [" a\n", " b\n"], 1)]
    assert queries("batch.json", tldr) == ["One two three."]


def test_a_file_without_a_usable_post_is_refused(tiny, capsys):
    message = refusal(capsys, tiny, tldr, queries=write_rows("a.jsonl", [{"post": " "}, {"post": ""}]))
    assert "every query is empty" in message


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1251", ["Сегодня утром погода была", " просто замечательной и тёплой", " ужасной, шёл холодный дождь"]),
        ("shift_jis", ["今朝の天気はどうでしたか", "とても良くて暖かかったです", "冷たい雨が降っていました"]),
        ("gbk", ["今天早上的天气怎么样", "天气非常好，也很暖和", "一直在下雨，我们都觉得很冷"]),
    ],
)
def test_another_encoding_is_refused_by_line_until_it_is_named(encoding, texts):
    Path("a.csv").write_bytes(table([dict(zip(ROWS[0], texts, strict=True))]).encode(encoding))
    with pytest.raises(script.UserError, match="line 2 is not UTF-8 text.*--encoding"):
        read("a.csv")
    assert read("a.csv", response_length=99, encoding=encoding) == [(texts[0], texts[1:], 0)]


def test_an_encoding_can_be_named():
    Path("a.txt").write_bytes("Καλημέρα".encode("cp1253"))
    assert queries("a.txt", encoding="cp1253") == ["Καλημέρα"]


def test_text_that_looks_like_token_ids_is_text():
    row = {"prompt": "[4, 3]", "chosen": "[3, 4]", "rejected": "[4, 3]"}
    Path("a.csv").write_text(table([row]))
    assert read("a.csv") == read(write_rows("a.jsonl", [row])) == [("[4, 3]", ["[3, 4]", "[4, 3]"], 0)]


def test_every_book_of_a_file_is_read():
    Path("books.txt").write_text(BOOK + BOOK.replace("It was late", "It was early").replace("Then it", "Next it"))
    assert [query[:12] for query in queries("books.txt")] == [
        "It was early",
        "It was late.",
        "Next it rain",
        "Then it rain",
    ]


def test_folders_globs_gzip_and_saved_data_sets():
    import datasets

    Path("folder").mkdir()
    Path("folder/a.jsonl.gz").write_bytes(gzip.compress(json.dumps(ROWS[0]).encode()))
    Path("folder/b.csv").write_text(table(ROWS[1:]))
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk("saved")
    assert read("folder") == read("folder/*") == read("saved") == read("saved/train") == EXPECTED


def test_a_long_query_is_on_one_side_however_it_is_cut(tiny):
    texts = [f"{a}{b} middle {b}{a}" for a in "abcdefgh" for b in "ijklm"]
    path = write_rows("a.jsonl", [{"prompt": text, "chosen": "a", "rejected": "b"} for text in texts])
    args, inputs = load(tiny, labels=path, queries=path, query_length=4, held_out_fraction=0.4, num_labels=99)
    by_start = {query.text[:2] for query in inputs.held_out}
    assert by_start == {x.query.text[:1:-1] for x in inputs.labels.held_out} and 8 < len(by_start) < 25


@pytest.mark.parametrize("column", ["text", "sample"])
def test_ratings_without_a_prompt_are_split_by_their_text(column):
    rows = [{column: f"Text {n % 30}", "score": n} for n in range(60)]
    _, data = prepared(labels=str(write_rows("a.jsonl", rows)), held_out_fraction=0.3)
    labels = script.sorted_labels(script.Args(), data.labels, 60)
    trained, held_out = ({tuple(x.responses[0]) for x in side} for side in (labels.trained, labels.held_out))
    assert held_out and not trained & held_out and len(labels.trained) + len(labels.held_out) == 60


def test_book_queries_are_windows_from_all_books_and_cross_paragraphs():
    books = [{"text": "".join(f"Book {name} line {n}.\n" for n in range(1500))} for name in "ABCDEFGH"]
    found = queries(write_rows("books.jsonl", books), start_text=".", end_text=".", max_queries=64)
    assert len(found) == 64 and {query.split()[1] for query in found} == set("ABCDEFGH")
    assert all(query.count("\n") > 5 and query.endswith(".") for query in found)


def test_an_article_is_repaired_as_in_the_original():
    text = "Editor's note: a long one. It goes on.\nPARIS (CNN) -- ``CafÃ© life,'' he said."
    assert tldr.clean_text("cnndm", text) == '"Café life," he said.'


def test_a_mirror_of_the_labels_gives_only_the_task(tiny):
    for task, row in zip(("sentiment", "descriptiveness"), ROWS, strict=True):
        Path("mirror", task).mkdir(parents=True)
        write_rows(f"mirror/{task}/offline_5k.json", [row])
    assert load(tiny, labels="mirror", held_out_fraction=0)[1].labels.counts()["read"] == 1


def test_many_queries_are_prepared_as_a_few_are():
    rows = [{"post": f"Post {number}: the cafÃ© &amp; more.", "number": number} for number in range(10_250)]
    write_rows("posts.jsonl", rows)
    state = torch.get_rng_state()
    with script.keeping_torch_as_it_is():
        torch.set_num_threads(2)
        found = prepared(tldr, queries="posts.jsonl", query_length=20)[1].queries
        assert torch.get_rng_state().equal(state)
    texts = {query.columns["number"]: query.text for query in found}
    assert texts == {number: f"Post {number}: the café & more." for number in range(10_250)}
