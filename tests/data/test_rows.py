"""Files as people save them, and rows in other frameworks' shapes."""

import gzip
import json
import random
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from real_hpc.data.prepare import Limits
from real_hpc.data.readers.text import MAX_ROW_CHARACTERS
from real_hpc.data.store import RowStore
from real_hpc.errors import UserError
from tests.support.models import word_tokenizer
from tests.support.rows import TOKENIZER, load

PROMPTS = ["Café, “naïve”; 3 €", 'Say "hi"\ntwice', "007"]
CSV = 'id,prompt\n1,"Café, “naïve”; 3 €"\n2,"Say ""hi""\ntwice"\n3,007\n'
JSONL = "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in PROMPTS)
USER, REPLY, OTHER = (
    {"role": role, "content": text}
    for role, text in (("user", "Hi"), ("assistant", "Yes"), ("assistant", "No"))
)


FILES = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16 without a mark.csv": CSV.encode("utf-16-le"),
    "windows.csv": CSV.encode("cp1252"),
    "semicolons.csv": 'id;prompt\n1;"Café, “naïve”; 3 €"\n2;"Say ""hi""\ntwice"\n3;007\n',
    "title.csv": "Our prompts, May\n\n" + CSV.replace("\n3,", "\n,\n\n3,"),
    "case.CSV": CSV.replace("id,prompt", "ID, Prompt "),
    "one column.csv": 'prompt\nCafé, “naïve”; 3 €\n"Say ""hi""\ntwice"\n007\n',
    "tabs.tsv": 'question\tid\nCafé, “naïve”; 3 €\t1\n"Say ""hi""\ntwice"\t2\n007\t3\n',
    "clean.jsonl": JSONL,
    "loose.jsonl": ("\n" + JSONL.replace("prompt", "Input")).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "array.json": json.dumps([{"prompt": prompt} for prompt in PROMPTS], indent=1).encode("utf-16"),
    "texts.json": json.dumps(PROMPTS),
    "columns.json": json.dumps({"prompt": PROMPTS, "id": [1, 2, 3]}),
    "wrapped.json": json.dumps({"version": 1, "data": [{"prompt": prompt} for prompt in PROMPTS]}),
    "metadata last.json": json.dumps(
        {"data": [{"prompt": p} for p in PROMPTS], "version": 1, "tags": [*"abc"]}
    ),
    "blank lines.jsonl": JSONL.replace("\n", "\n" * 9_000_000, 1),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_same_prompts_however_it_was_saved(name):
    assert [row.prompt for row in load(name, FILES[name])] == PROMPTS


def test_a_table_may_be_larger_than_a_row():
    prompts = [f"{number} " + "a" * 3000 for number in range(2000)]
    pd.DataFrame({"prompt": prompts, "id": range(2000)}).to_json("frame.json")
    assert Path("frame.json").stat().st_size > MAX_ROW_CHARACTERS
    assert [row.prompt for row in load("frame.json", tokenizer=word_tokenizer())] == prompts


def test_stray_quotes_lose_no_row_silently(capsys):
    content = 'prompt\tid\n"a\t1\nb\t2\nc 5"\t3\n'
    assert [row.prompt for row in load("a.tsv", content, quoted=False)] == ['"a', "b", 'c 5"']
    assert [row.prompt for row in load("a.tsv", quoted=True)] == ["a\t1\nb\t2\nc 5"]
    assert len(load("prose.csv", 'id,prompt\n1,"Dear all\nyes, go"\n')) == 1 and not capsys.readouterr().err
    load("a.csv", content.replace("\t", ","))
    assert "a.csv, line 2: a quote opens" in capsys.readouterr().err


@pytest.mark.parametrize("start, end", [("", ""), ('[{"role": ', "}]"), ("[{'role': ", "}]")])
def test_a_deeply_nested_cell_is_text(start, end):
    cell = start + "[" * 100_000 + end
    pd.DataFrame({"prompt": [cell], "extra_info": [cell]}).to_csv("a.csv")
    assert load("a.csv", tokenizer=word_tokenizer())[0].prompt == cell


def test_plain_text_and_other_scripts():
    russian = ["Расскажи короткую историю о море и старом рыбаке.", "Почему небо голубое, а трава зелёная?"]
    assert [row.prompt for row in load("a.txt", " \r\n\r\n".join(russian).encode("cp1251"))] == russian
    assert [row.number for row in load("a.txt")] == [1, 3]


@pytest.mark.parametrize(
    "text, encoding",
    [
        ("Où est la bibliothèque? Expliquez à un élève.", "cp1252"),
        ("Não há razão para a ação", "cp1252"),
        ("It costs £5 at 20°C", "cp1252"),
        (
            "Czy był to dobry pomysł? Wyjaśnij, dlaczego książka jest ciekawa i napisz krótką odpowiedź.",
            "cp1250",
        ),
        ("Γιατί ο ουρανός είναι μπλε; Εξήγησε με ένα παράδειγμα.", "cp1253"),
        ("空が青いのはなぜですか。例を挙げて説明してください。", "cp932"),
        ("Perché è così? Però più città", "utf-8"),
        ("# coding: latin-1 café", "utf-8"),
        ("😀😀😀 ∑∫√ ≠≤ ♠♣", "utf-8"),
        ("{}[]<>|~#$%^&*=+", "utf-8"),
    ],
)
def test_text_is_read_as_it_was_written_and_a_guess_is_named(text, encoding, capsys):
    for end in ("\n", "\n\n"):  # an even number of bytes could also be UTF-16
        assert load("a.txt", (text + end).encode(encoding))[0].prompt == text
    assert ("set data.encoding" in capsys.readouterr().err) == (encoding != "utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_the_end_of_the_sample_cuts_no_character(encoding):
    for size in range(400, 416, 4):
        with patch("real_hpc.data.readers.text.SAMPLE_BYTES", size):
            assert {row.prompt for row in load("a.txt", ("Un café coûte 3 €\n" * 50).encode(encoding))} == {
                "Un café coûte 3 €"
            }


@pytest.mark.parametrize(
    "text, encoding", [("Un café coûte 3 €", "cp1252"), ("Почему небо голубое, а трава зелёная?", "cp1251")]
)
def test_one_late_row_shows_the_encoding(text, encoding):
    content = ("Why is the sky blue on a clear day?\n" * 2000 + f"{text}\n").encode(encoding)
    with patch("real_hpc.data.readers.text.SAMPLE_BYTES", 10_000):
        assert load("a.txt", content)[-1].prompt == text


def test_parquet_and_saved_data_sets():
    import datasets

    row = {
        "data_source": "gsm8k",
        "prompt": [USER],
        "reward_model": {"style": "rule", "ground_truth": "4"},
        "extra_info": {"index": 0},
    }
    pq.write_table(pa.Table.from_pylist([row]), "verl.parquet")
    datasets.DatasetDict(train=datasets.Dataset.from_list([row])).save_to_disk("saved")
    for source in ("verl.parquet", "saved"):
        [found] = load(source)
        assert (found.cells, TOKENIZER.decode(found.prompt_ids)) == (row, "user: Hi<|end|>assistant: ")


CHAT, END = "user: Hi<|end|>assistant: ", "<|end|>"
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: So?\n\nHuman: Go\n\nAssistant:"


@pytest.mark.parametrize(
    "row, kind, settings, expected",
    [
        ({"prompt": "Hi"}, "prompt", {"chat": True}, [CHAT]),
        ({"messages": [USER, REPLY]}, "prompt", {}, [CHAT]),
        ({"prompt": "no", "Ask": "Hi"}, "prompt", {"prompt_key": "ask"}, ["Hi"]),
        (
            {"instruction": "Sum", "input": "1 2", "output": " 3"},
            "completion",
            {},
            ["Sum\n\n1 2", f" 3{END}"],
        ),
        ({"prompt": [USER], "completion": [REPLY]}, "completion", {}, [CHAT, f"Yes{END}"]),
        ({"messages": [USER, REPLY]}, "completion", {}, ["u", f"{CHAT[1:]}Yes{END}"]),
        (
            {"prompt": "Hi", "chosen": " a b", "rejected": " a c"},
            "pair",
            {},
            ["Hi", f" a b{END}", f" a c{END}"],
        ),
        (
            {"prompt": [USER], "chosen": [REPLY], "rejected": [OTHER]},
            "pair",
            {},
            [CHAT, f"Yes{END}", f"No{END}"],
        ),
        (
            {"prompt": "Hi", "chosen": [USER, REPLY], "rejected": [USER, OTHER]},
            "pair",
            {},
            [CHAT, f"Yes{END}", f"No{END}"],
        ),
        (
            {"chosen": TRANSCRIPT + " I do", "rejected": TRANSCRIPT + " I go"},
            "pair",
            {},
            [TRANSCRIPT, f" I do{END}", f" I go{END}"],
        ),
        ({"chosen": "a", "rejected": "b"}, "pair", {}, [END, f"a{END}", f"b{END}"]),
        (
            {"input": "Hi", "a": "x", "b": "y", "label": 2},
            "pair",
            {"chosen_key": "a", "rejected_key": "b", "label_key": "label"},
            ["Hi", f"y{END}", f"x{END}"],
        ),
    ],
)
def test_row_shapes(row, kind, settings, expected):
    [found] = load("rows.jsonl", json.dumps(row), kind, **settings)
    assert [TOKENIZER.decode(ids) for ids in (found.prompt_ids, *found.response_ids)] == expected


BAD_FILES = {
    "broken.jsonl": (
        '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}',
        "broken.jsonl, line 3: the row is not valid JSON",
    ),
    "empty cell.jsonl": ('{"prompt": "a"}\n{"prompt": " "}', "line 2: prompt is empty"),
    "other key.jsonl": ('{"ask": "a"}', r"line 1: no column .* data.prompt_key to one of \['ask'\]"),
    "twice.jsonl": ('{"prompt": "a", "prompt": "b"}', "appears twice"),
    "array.json": ('[\n{"prompt": "a"},\n{"prompt": {"a": 1}}\n]', "line 3: prompt must be a text"),
    "cut.json": ('[{"prompt": "a"},', "must end with"),
    "commas.csv": ("prompt,id\na,1\nb, and c,2\n", "line 3: the row has 3 cells and the header 2"),
    "quote.csv": ('prompt,id\n"a,1\nb,2\n', "line 2: a quote is not closed"),
    "stray quotes.tsv": ('prompt\tid\n"a\t1\nb\t2\nc 5"\t3\n', "line 2: a quote opens .* data.quoted=false"),
    "two splits.json": ('{"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}', "must end with"),
    "table.json": ('{"prompt": {"0": "a", "1": null}}', "table.json, row 2: prompt is empty"),
    "headless.csv": ("a,1\nb,2\n", "has no header"),
    "mixed.txt": ("déjà vu, où ça\n".encode() * 3 + b"caf\xe9\n", "set data.encoding"),
    "noise.txt": (random.Random(0).randbytes(4000), "cannot tell the encoding .* set data.encoding"),
    "nothing.jsonl": ("\n", "has no rows"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "cannot read"),
    "huge.txt": ("a\n" + "b" * (MAX_ROW_CHARACTERS + 9), "line 2: a row may have 4,194,304 characters"),
    "huge.jsonl": ('"a"\n"' + "b" * 3 * MAX_ROW_CHARACTERS, "line 2: a row may have 4,194,304 characters"),
    "absent.csv": (None, "does not exist"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_with_its_line_and_cause(name):
    content, message = BAD_FILES[name]
    with pytest.raises(UserError, match=message):
        load(name, content)


def test_length_is_judged_after_the_chat_template(capsys):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "w3 w4 w5 {{ messages[0].content }} w6 w7 w8"
    options = {"limits": Limits(16, 32, 67), "tokenizer": tokenizer, "chat": True}
    with pytest.raises(UserError, match="line 2: the prompt has 20 tokens, over max_prompt_length=16"):
        load("rows.txt", "w9\n" + "w9 " * 14, **options)
    assert len(load("rows.txt", overlong="drop", **options)) == 1
    assert "dropped 1 of 2 rows" in capsys.readouterr().err


def test_each_epoch_takes_every_row_once_in_a_seeded_order():
    load("rows.txt", "\n".join(map(str, range(5000))))
    numbers = [
        [row.number for row in RowStore(Path("rows.arrow"), seed).take(range(10_000))] for seed in (0, 0, 1)
    ]
    assert sorted(numbers[0][:5000]) == sorted(numbers[0][5000:]) == list(range(1, 5001))
    assert numbers[0] == numbers[1] != numbers[2] and numbers[0][:5000] != numbers[0][5000:]
