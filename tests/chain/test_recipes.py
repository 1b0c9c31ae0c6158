import json
import re

import pytest

from mrc_ds import UserError
from mrc_ds.chain.checks import check_settings
from mrc_ds.chain.preparation import plan_preparation
from mrc_ds.chain.recipe import load_recipe
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.windows.reach import Reach
from mrc_ds.data.windows.tokens import TextTokenizer
from mrc_ds.data.windows.windower import Windower
from mrc_ds.runs.folder import Status
from mrc_ds.settings.flags import is_free
from mrc_ds.settings.groups import ABILITIES, WindowSettings
from mrc_ds.system.cache import shipped
from mrc_ds.system.files import write_json
from mrc_ds.training.plan import resolve
from tests.support.files import DEV_TRANSLATIONS, SAMPLE, TRAIN_TRANSLATIONS, as_flags, read_json, shared
from tests.support.models import SENTENCEPIECE, hub_tokenizer
from tests.support.releases import unpack

HOME = shipped("recipes")
RECIPES = [
    str(path.relative_to(HOME).with_suffix("")) for path in sorted(HOME.rglob("*.yaml")) if path.parent.name != "common"
]
ONE_FOR_EACH_HEAD = ("esp/cjrc_large_macbert_span", "ablations/no_spe", "xlrc/5_chinese_drcd_cmrc")


@pytest.fixture(scope="module")
def cmrc_dev():
    return read_files([shared("data/cmrc2018/dev.json.gz")], Use.VALIDATE).examples


def on_the_sample(tiny):
    files = {"train_file": SAMPLE / "train.zh.json", "validation_file": SAMPLE / "dev.zh.json"}
    translations = {"train_translations": TRAIN_TRANSLATIONS, "validation_translations": DEV_TRANSLATIONS}
    return as_flags({"model_name_or_path": tiny, "max_steps": 2, **files, **translations})


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_has_valid_settings_and_can_make_all_its_files(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MRC_DOCUMENTS", str(SAMPLE / "documents/leases"))
    recipe = load_recipe(name, None, {})
    check_settings(recipe)
    plan = plan_preparation(recipe, recipe.stages)
    assert bool(plan.downloads) == recipe.needs_gpu == (name not in ("demo_chain", "from_documents"))
    translates = recipe.needs_gpu and any(stage.settings.head == "xlrc" for stage in recipe.stages)
    assert ("facebook/m2m100_418M" in plan.models) == translates


@pytest.mark.parametrize(
    "name",  # tests/generation has from_documents, which makes its own data
    [
        n if n in ONE_FOR_EACH_HEAD else pytest.param(n, marks=pytest.mark.full)
        for n in RECIPES
        if n != "from_documents"
    ],
)
def test_every_recipe_trains_with_a_tiny_encoder_on_the_sample(name, tiny, tmp_path, cli):
    halved = ["--student.keep_layers=1"] * name.endswith("_student")  # the tiny encoder has two layers
    printed = cli("chain", name, "--output_dir", tmp_path, *on_the_sample(tiny), *halved)
    stages = load_recipe(name, str(tmp_path), {}).stages
    assert printed.count("finished") == len(stages)
    assert read_json(stages[-1].run.model / "config.json")["mrc_ds"]["head"]["head"] == stages[-1].settings.head


def test_every_published_figure_has_a_recipe():
    text = shared("MODELS.md").read_text().split("## Published settings")[1]
    published = {tuple(map(float, pair)) for pair in re.findall(r"(\d+\.\d+) / (\d+\.\d+)", text)}
    assert len(published) > 30
    assert {pair for name in RECIPES for pair in load_recipe(name, None, {}).published.values()} == published


@pytest.mark.parametrize("name", ["xlrc_chain", "xlrc_chain_4", "xlrc_chain_8gpu", "xlrc_chain_carry"])
def test_the_xlrc_chains_train_our_best_model(name, monkeypatch):
    monkeypatch.setenv("MRC_DATA", "/sets")
    stages = load_recipe(name, None, {}).stages
    for stage in stages:
        own = stage.settings
        assert (own.xlrc_form, own.max_answer_length, own.source_dropout, own.scoring) == ("stable", 64, 0.1, "linear")
        assert (own.max_seq_length, own.doc_step) == (384 if "squad" in stage.name else 512, None)
        assert own.per_device_train_batch_size * own.max_seq_length * (1 + len(own.train_translations)) <= 24 * 512
    assert [stage.name for stage in (stages[0], *stages[-2:])] == ["squad", "drcd", "cmrc"]
    for own in (stage.settings for stage in stages[-2:]):
        assert own.xlrc_carry
        assert all(path.endswith(".labelled.json") for path in own.train_translations.values())
    assert stages[0].settings.train_file == ("/sets/squad/train-v1.1.json",)
    assert stages[-1].settings.model_name_or_path == f"runs/{name}/drcd/model"


@pytest.mark.parametrize(("release", "edition"), [("7c08c0d", {}), ("62f13b2", {"edition": 2})])
def test_the_papers_recipes_and_begun_chains_keep_the_settings_of_a_release(tmp_path, monkeypatch, release, edition):
    def training(recipe):
        stages = [stage.settings.values() for stage in recipe.stages]
        # A stage used to lose these abilities unless its data had them, which today's recipes ask for in so many words.
        stages = [values | {name: values[name] or None for name in ABILITIES} for values in stages]
        return [{name: value for name, value in values.items() if not is_free(name)} for values in stages]

    monkeypatch.chdir(tmp_path)
    unpack(release, tmp_path, ["recipes"])
    for path in sorted(tmp_path.glob("recipes/**/*.yaml")):
        name = str(path.relative_to(tmp_path / "recipes"))
        if name.startswith("common/"):
            continue
        then, folder = load_recipe(str(path), None, {}), f"runs/{path.stem}"
        changed = path.stem in ("xlrc_chain", "xlrc_chain_4", "xlrc_chain_8gpu", "xlrc_chain_student")
        assert (training(load_recipe(name, folder, {})) != training(then)) == changed, name
        if changed:
            stored = {"format_version": 1, "recipe": path.stem, "stages": [stage.name for stage in then.stages]}
            write_json(then.folder / "chain.json", stored | edition)
            assert edition or training(load_recipe(name, folder, {})) != training(then)  # it has stored nothing yet
            then.stages[0].run.write_status(Status("stopped", resolve(then.stages[0].settings).values()))
            for _ in range(2):  # the second time with the index that this release writes
                now = load_recipe(name, folder, {})
                assert training(now) == training(then), name
                now.write_index()


@pytest.mark.parametrize(
    "name", ["xlrc_chain", "xlrc_chain_8gpu", "xlrc_chain_carry", "esp_chain_large", "xlrc/3_cmrc_160"]
)
def test_our_recipes_leave_few_of_cmrcs_answers_out_of_reach_and_the_papers_many(name, cmrc_dev):
    stages = load_recipe(name, None, {}).stages
    settings, encoder = stages[-1].settings, stages[0].settings.model_name_or_path
    tokenizer = hub_tokenizer(SENTENCEPIECE if name == "esp_chain_large" else encoder)
    windower = Windower(TextTokenizer.of(tokenizer), settings.part(WindowSettings))
    reach = Reach.of(cmrc_dev, windower, settings.max_answer_length)
    lost = len({*reach.in_no_window, *reach.too_long, *reach.without_tokens}) / reach.total
    assert lost > 0.04 if name.startswith("xlrc/") else lost < 0.01


def test_flags_override_every_stage_or_one_and_the_model_goes_to_the_first():
    flags = {"batch_size": "5", "drcd.batch_size": "9", "model_name_or_path": "a/b", "model_revision": "v2"}
    settings = [stage.settings for stage in load_recipe("recipes/xlrc_chain.yaml", "out", flags).stages]
    assert [stage.batch_size for stage in settings] == [5, 9, 5]
    assert [(s.model_name_or_path, s.model_revision) for s in settings[:2]] == [
        ("a/b", "v2"),
        ("out/squad/model", None),
    ]
    with pytest.raises(UserError, match="has no stage dcrd"):
        load_recipe("xlrc_chain", None, {"dcrd.seed": "1"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stage: []", "Did you mean stages?"),
        ("seed: 1", "Settings go under `settings`"),
        ("settings: {}", "has no stages"),
        ("stages: [a]", "a list of mappings"),
        ("stages: [{name: ../a}]", "a name of its own"),
        ("stages: [{name: a}, {name: a}]", "a name of its own"),
        (
            "stages: [{name: a, batch_sise: 1}]",
            "stage a: the key batch_sise is not a setting. Did you mean batch_size?",
        ),
        ("stages: [{name: a}]", "stage a: --model_name_or_path is required"),
        ("extends: r.yaml", "extends itself"),
        ("extends: demo_chain\nprepare: [{translate: a.json}]", "prepare step 1"),
        ("extends: demo_chain\nformat_version: 2", "Upgrade mrc-ds"),
    ],
)
def test_mistakes_in_a_recipe_are_named(tmp_path, cli, text, message):
    (tmp_path / "r.yaml").write_text(text)
    assert message in cli("chain", tmp_path / "r.yaml", "--dry_run", status=2)


def test_a_table_runs_over_seeds_and_stands_beside_the_published_figures(tiny, tmp_path, cli):
    command = (
        "reproduce",
        "esp",
        "--only",
        "cmrc_bert_*",
        "--seeds",
        "1,2",
        "--output_dir",
        tmp_path,
        *on_the_sample(tiny),
    )
    assert cli(*command, "--dry_run").count("cmrc: train") == 4
    assert not list(tmp_path.iterdir())
    assert cli(*command, "--task", 3).count("1 of 2") == 3
    assert [path.relative_to(tmp_path).parts[:2] for path in tmp_path.glob("*/*")] == [("cmrc_bert_span", "seed-2")]
    printed = cli(*command)
    rows = {
        tuple(cells[:2]): cells[2:]
        for cells in ([c.strip() for c in line.split("|")[1:-1]] for line in printed.splitlines())
    }
    f1 = [read_json(tmp_path / f"cmrc_bert_esp/seed-{seed}/cmrc/metrics.json")["f1"] for seed in (1, 2)]
    assert rows["cmrc_bert_esp", "linear"][2:] == [
        f"{sum(f1) / 2:.2f} ± {abs(f1[0] - f1[1]) / 2**0.5:.2f}",
        "68.7 / 86.3",
    ]
    control = tmp_path / "control"
    scores = [
        json.loads(
            cli("predict", run / "cmrc/model", SAMPLE / "dev.zh.json", "--scoring=ilf", "--output_dir", control)
        )["f1"]
        for run in tmp_path.glob("cmrc_bert_span/*")
    ]
    assert rows["cmrc_bert_span", "ilf"][2].startswith(f"{sum(scores) / 2:.2f} ±")
    assert rows["cmrc_bert_span", "ilf"][3] == "-"
    assert cli(*command, "--table") == printed
    assert "depart from their recipes by --model_name_or_path, --max_steps" in printed

    for other in (f"--validation_file={SAMPLE}/train.zh.json", "--max_steps=3"):
        changed = [*(word for word in command if not str(word).startswith(other.split("=")[0])), other]
        table = cli(*changed, "--table")
        assert (table.count("0 of 2"), table.count(f"other data or settings: {other.split('=')[0]}: was")) == (6, 4)
    assert cli(*changed, "--dry_run").count("needs --rerun") == 4
    assert "Pass --rerun" in cli(*changed, "--submit", status=2)
    assert cli(*changed, "--task", 0, "--rerun").count("1 of 2") == 3


def test_every_row_of_the_xlrc_table_has_its_published_figure_before_any_run(tmp_path, cli):
    rows = cli("reproduce", "xlrc", "--table", "--output_dir", tmp_path).splitlines()[2:]
    assert [bool(re.search(r"\| raw .*\| \d\d\.\d+ / \d\d\.\d+ +\|$", row)) for row in rows] == [True] * 9


def test_dropped_stages_are_named_and_a_hyphenated_stage_takes_flags(tmp_path, cli, caplog):
    stage = f"{{name: my-stage, train_file: {SAMPLE}/train.zh.json}}"
    (tmp_path / "r.yaml").write_text(f"extends: demo_chain\nstages: [{{name: english}}, {stage}]")
    for spelling in ("my-stage", "my_stage"):
        assert "| 77 " in cli("chain", tmp_path / "r.yaml", "--dry_run", f"--{spelling}.batch_size", 77)
    assert "drops japanese, chinese of the recipe that it extends. To keep one, add {name: japanese}" in caplog.text


def test_the_papers_recipes_pin_its_form_and_no_others_do():
    for name in RECIPES:
        forms = {stage.settings.xlrc_form for stage in load_recipe(name, None, {}).stages}
        assert forms == {"published" if name.startswith("xlrc/") else "stable"}


def test_a_begun_chain_keeps_a_shipped_recipe_that_changes_later(tmp_path, caplog):
    load_recipe("xlrc_chain", str(tmp_path), {}).write_index()
    index = read_json(tmp_path / "chain.json")
    assert "common/xlrc_sets.yaml" in index["shipped"] and "began before" not in caplog.text
    index["shipped"]["xlrc_chain.yaml"]["settings"]["weight_decay"] = "0.5"
    write_json(tmp_path / "chain.json", index)
    assert {stage.settings.weight_decay for stage in load_recipe("xlrc_chain", str(tmp_path), {}).stages} == {0.5}
    assert "began before the recipe xlrc_chain changed" in caplog.text
