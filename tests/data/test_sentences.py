import random
import re

import pytest

from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.sentences import sentences
from tests.support.files import shared


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("zh", "桥建于宋代。|1987年重修。|iPhone来了！|3天够吗？|１０天。"),
        ("zho_Hans", "他说：「桥很旧。|它该修了。」|1987年重修。"),
        ("zh", "王延禀（？－931年）演过《冲呀！瘦薪兵团》。|圆周率是3.14。"),
        ("ja", "橋は宋代に建てられた。|1987年に修理された。|「行く。」と彼は言った。"),
        ("km", "ស្ពាននេះចាស់។ |1987 ជួសជុល។"),
        ("deu_Latn", "Am 3. Mai wog er ca. 4 kg und wurde bekannt. |1987 ging er."),
        ("en", "See No. 5 of Jones et al. 1998. |It is 3.5 m long. |1987 saw repairs."),
        ("th", "สะพานนี้สร้างขึ้นในสมัยราชวงศ์ซ่ง |ได้รับการบูรณะในปี พ.ศ. 2530 และยังคงใช้งานอยู่ในปัจจุบัน"),
        ("th", "ผู้ออกแบบสะพานแห่งนี้คือ นายสมชายวิศวกรใหญ่ ใจดี |ชาวบ้านใช้สะพานข้ามแม่น้ำทุกวัน"),
    ],
)
def test_a_text_is_cut_at_the_ends_of_its_sentences_and_nowhere_else(language, text):
    assert sentences(text.replace("|", ""), language) == [part.strip() for part in text.split("|")]


def test_no_sentence_of_cmrc_runs_on_into_a_number():
    passages = {
        example.context for example in read_files([shared("data/cmrc2018/dev.json.gz")], Use.TRANSLATE).examples
    }
    found = [sentence for passage in passages for sentence in sentences(passage, "zh")]
    assert not [sentence for sentence in found if re.search(r"。\d", re.sub(r"[（(].*[）)]", "", sentence))]


def test_nothing_is_lost_from_any_text():
    chance, parts = (
        random.Random(0),
        [*"。！？.?「」（）《》“”，1aA桥と \n\r\t\u2028\x85\xa0😀", ". ", "\n\n", "Wort. ", "สะพานนี้สร้างขึ้น"],
    )
    for _ in range(2000):
        text = "".join(chance.choices(parts, k=chance.randrange(40)))
        found = sentences(text, chance.choice(["zh", "ja", "en", "de", "th", "not a language"]))
        assert "".join("".join(found).split()) == "".join(text.split())
