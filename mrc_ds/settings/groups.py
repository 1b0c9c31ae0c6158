"""Every setting with its type, default and help line: the one source of flags, YAML keys and docs."""

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from mrc_ds.settings.head import HeadSettings
from mrc_ds.settings.schema import Group, map_paths, setting
from mrc_ds.settings.shipped import HEAD_FIELDS, HEAD_GROUPS, TECHNIQUE_FIELDS, TECHNIQUE_GROUPS
from mrc_ds.system.errors import UserError
from mrc_ds.system.values import UNNAMED

SEGMENT_MARKS = ",.?!，。？！．｡､،؟۔।॥։።፣။។"
VALIDATION_SEED = 42
# The settings for what a model can answer besides one span, each with its name in the `ModelSpec`.
ABILITIES = {"can_abstain": "abstains", "can_say_yes_or_no": "yes_no", "can_give_several_spans": "tagger"}
WHOLE_GATE = 32.0  # the --xlrc_carry_weight at which a gate is neither weakened nor strengthened
Scoring = Literal["raw", "ilf", "linear", "expected"]
Metric = Literal["auto", "squad", "cmrc", "drcd", "cjrc", "mlqa", "korquad", "multispan"]
Precision = Literal["fp16", "bf16", "fp32"]
OnBadRecord = Literal["error", "skip"]


@dataclass(frozen=True, kw_only=True)
class EncoderSettings(Group):
    """Encoder"""

    model_name_or_path: str = setting(
        "", "A Hub name, a local encoder, or an earlier run's model/, whose heads carry over.", path=True
    )
    model_revision: str | None = setting(None, "The branch, tag or commit of a Hub model.")
    trust_remote_code: bool = setting(False, "Let the model's own Python code run.", free=True)
    dropout: float | None = setting(None, "Dropout everywhere. Default: the encoder's.", at_least=0, below=1)
    do_lower_case: bool | None = setting(
        None, "Lower-case the text. Default: only when the vocabulary has no capital letters."
    )
    packed_encoder: bool = setting(True, "Run without padding, if the family can. False runs the transformers model.")
    decoder_attention: Literal["bidirectional", "causal"] | None = setting(
        None, "How a decoder such as Llama reads. Default: in both directions, but a trained reader keeps its way."
    )
    keep_layers: int | None = setting(None, "Start from so many evenly spaced layers of the model.", at_least=1)
    keep_layers_within: float = setting(
        0.75,
        "Space them over this share of the model's depth, from the bottom.",
        above=0,
        at_most=1,
        needs="keep_layers",
    )


@dataclass(frozen=True, kw_only=True)
class ReadingSettings(Group):
    """Reading data"""

    on_bad_record: OnBadRecord = setting("error", "What to do with a record that cannot be mended.")
    encoding: str | None = setting(None, "The text encoding of the data files. Default: detected.")
    columns: dict[str, str] = setting({}, "A table's own names, as context=review,answer=human_ans_spans.")
    blank_is_no_answer: bool | None = setting(
        None, "A blank answer means that the passage holds none. Default: that nobody has labelled the question."
    )
    several_answers: bool | None = setting(
        None, "Read the listed answers of a question as the parts of one answer. Default: where the format says so."
    )

    def reading(self) -> dict[str, Any]:
        """The options of `read_files`."""
        return {name: getattr(self, name) for name in ReadingSettings.declared()}


@dataclass(frozen=True, kw_only=True)
class FileSettings(ReadingSettings):
    """Reading data"""

    # For the commands that train no model, where this can mean nothing else.
    can_abstain: bool = setting(False, "The same as --blank_is_no_answer.")

    def reading(self) -> dict[str, Any]:
        return super().reading() | {"blank_is_no_answer": self.blank_is_no_answer or self.can_abstain}


@dataclass(frozen=True, kw_only=True)
class DataSettings(ReadingSettings):
    """Data"""

    train_file: tuple[str, ...] = setting((), "One training file, or several as a.json,b.csv.", path=True)
    unlabelled_file: tuple[str, ...] = setting(
        (), "Questions and passages without labels, for --teacher or a technique. They are never scored.", path=True
    )
    validation_file: dict[str, str] = setting(
        {}, "One file, or several as name=path,name=path. The first is the main one.", path=True
    )
    test_file: str | dict[str, str] | None = setting(
        None, "A file to predict after training, or several as name=path,name=path. They need no answers.", path=True
    )
    dataset_name: str | None = setting(None, "A data set for the datasets library, in place of --train_file.")
    dataset_config_name: str | None = setting(None, "The configuration of --dataset_name.", needs="dataset_name")
    train_translations: dict[str, str] = setting({}, "Translations, as en=a.json,ja=b.json.", path=True)
    validation_translations: dict[str, str] = setting({}, "The same for the validation files.", path=True)
    test_translations: dict[str, str] = setting({}, "The same for the test file.", path=True)
    validation_fraction: float = setting(
        0.0, "Hold out about this share of the training questions, by whole articles.", at_least=0, below=1
    )
    validation_seed: int | None = setting(
        None, f"Chooses those articles. Default: {VALIDATION_SEED}.", at_least=0, needs="validation_fraction"
    )
    train_fraction: float = setting(1.0, "Train on this share of the questions, from the start.", above=0, at_most=1)
    max_train_samples: int | None = setting(None, "Train on the first so many questions.", at_least=1)
    max_eval_samples: int | None = setting(None, "Validate on the first so many questions of each set.", at_least=1)
    cache_dir: str | None = setting(
        None, "Where windows are cached. Every node must see it. Default: under $MRC_CACHE.", path=True, free=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("train_translations", "validation_translations", "test_translations"):
            require_languages(getattr(self, name), f"--{name}")

    @property
    def test_files(self) -> dict[str, str]:
        return {"test": self.test_file} if isinstance(self.test_file, str) else self.test_file or {}

    def paths(self) -> list[str]:
        """Of all the data files and translations."""
        found: list[str] = []
        for name in DATA_FILES:
            map_paths(getattr(self, name), found.append)
        return found


DATA_FILES = [name for name, item in DataSettings.declared().items() if "path" in item.metadata and name != "cache_dir"]


def _require_classes(names: tuple[str, ...], flag: str) -> None:
    for name in names:
        if not re.fullmatch(r"[\w.]+:\w+", name):
            raise UserError(f"{flag} names each as package.module:Class, not {name!r}.")


def require_languages(translations: dict[str, str], flag: str) -> None:
    if UNNAMED in translations:
        raise UserError(f"{flag} needs the language of each file, as in en={translations[UNNAMED]}.")


@dataclass(frozen=True, kw_only=True)
class WindowSettings(Group):
    """Windows"""

    max_seq_length: int = setting(512, "Tokens in a window, question and separators included.", at_least=16)
    max_question_length: int = setting(64, "A question is cut to this, and to half the window.", at_least=1)
    max_source_length: int | None = setting(
        None, "Tokens in a translation's window. Default: --max_seq_length.", at_least=16
    )
    doc_stride: int = setting(128, "Tokens that neighbouring windows share; at most half of a window.", at_least=0)
    doc_step: int | None = setting(None, "Tokens from one window to the next, in place of --doc_stride.", at_least=1)
    segment_marks: str = setting(SEGMENT_MARKS, "The characters after which a segment ends.")
    segment_by_script: bool = setting(
        True, "Also cut as the passage's script needs: Japanese at 、, and Thai at its spaces."
    )
    max_segments: int = setting(128, "Past this many segments in a window, the shortest neighbours merge.", at_least=3)


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(Group):
    """Training"""

    batch_size: int = setting(24, "Windows per optimizer step, over all ranks. Any number.", at_least=1)
    per_device_train_batch_size: int | None = setting(
        None, "The most windows in one pass; accumulation follows. Default: no limit.", at_least=1, free=True
    )
    per_device_eval_batch_size: int = setting(32, "Windows in one pass of evaluation.", at_least=1, free=True)
    answer_windows_only: bool = setting(False, "Train only on windows that hold their answer, if there is one.")
    negatives: int = setting(
        0, "Add so many wrong passages for each training question, which a search finds, as unanswerable.", at_least=0
    )
    source_dropout: float = setting(
        0.1, "The chance of hiding a language from a training question.", at_least=0, at_most=1
    )
    learning_rate: float | None = setting(
        None,
        "The peak learning rate. Default: 3e-5, or with LoRA 5e-4; a decoder's follows from its weights' size.",
        at_least=0,
    )
    head_learning_rate: float | None = setting(None, "The same for the head. Default: --learning_rate.", at_least=0)
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup", "inverse_sqrt"] = setting(
        "linear", "The schedule, as in transformers."
    )
    num_train_epochs: float = setting(2.0, "Passes over the training windows.", above=0)
    max_steps: int | None = setting(None, "Optimizer steps, in place of --num_train_epochs.", at_least=0)
    warmup_ratio: float = setting(0.1, "The share of the steps in which the rate rises.", at_least=0, at_most=1)
    warmup_steps: int | None = setting(None, "Their number, in place of --warmup_ratio.", at_least=0)
    adam_beta1: float | None = setting(None, "Default: the DeepSpeed file's, else 0.9.", at_least=0, below=1)
    adam_beta2: float | None = setting(None, "Default: the DeepSpeed file's, else 0.999.", at_least=0, below=1)
    adam_epsilon: float | None = setting(None, "Default: the DeepSpeed file's, else 1e-8.", above=0)
    weight_decay: float = setting(0.0, "AdamW's decay, of matrices only.", at_least=0)
    max_grad_norm: float = setting(1.0, "Gradients are clipped to this norm; 0 turns that off.", at_least=0)
    can_abstain: bool | None = setting(
        None, "Let the model give no answer. Default: if the starting model can, or the training data has such answers."
    )
    can_say_yes_or_no: bool | None = setting(None, "The same for yes and no.")
    can_give_several_spans: bool | None = setting(None, "The same for answers of several spans.")
    outputs: tuple[str, ...] = setting(
        (), "What else the model gives, as package.module:Class. With --head auto, a trained reader keeps its own."
    )
    seed: int = setting(42, "Fixes new weights, data order and dropout.", at_least=0)
    precision: Precision | None = setting(None, "Also --fp16 and --bf16. Default: fp16 on a GPU, fp32 on a CPU.")
    deepspeed: str = setting(
        "zero1", "A DeepSpeed JSON file, or zero0 to zero3, or zero1_offload to zero3_offload.", path=True
    )
    gradient_checkpointing: bool = setting(False, "Recompute each layer's activations to save memory.", free=True)
    speedups: Literal["auto", "on", "off"] = setting(
        "auto", "auto uses the fast paths that this card has passed in a trial.", free=True
    )
    torch_compile: bool | None = setting(
        None, "Fuse each layer's dropout, residuals and norms. Default: as --speedups decides.", free=True
    )
    cuda_graphs: bool | None = setting(
        None, "Replay forward and backward as CUDA graphs. Default: as --speedups decides.", free=True
    )
    ddp_timeout: int = setting(1800, "Seconds to wait for a silent rank before failing.", at_least=1, free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_classes(self.outputs, "--outputs")

    @property
    def peak_rate(self) -> float:
        """`training.plan.resolve` first puts in the default that suits the model and the techniques."""
        return 3e-5 if self.learning_rate is None else self.learning_rate


@dataclass(frozen=True, kw_only=True)
class TechniqueSettings(Group):
    """Techniques"""

    techniques: tuple[str, ...] = setting(
        (), "Your own ways of training, as package.module:Class, with commas between."
    )
    # Only those given, until the techniques have been imported and `with_technique_settings` adds the rest.
    technique_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_classes(self.techniques, "--techniques")

    def values(self) -> dict[str, Any]:
        return super().values() | self.technique_options


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Group):
    """Output"""

    output_dir: str = setting("", "The run's folder. The same command resumes the run in it.", path=True, free=True)
    overwrite: bool = setting(False, "Replace files there that mrc-ds did not write. Never an input.", free=True)
    save_steps: int | None = setting(None, "Save a checkpoint every so many steps.", at_least=1, free=True)
    save_epochs: int | None = setting(None, "Save a checkpoint every so many epochs.", at_least=1, free=True)
    save_minutes: float = setting(30.0, "Save a checkpoint after so many minutes without one.", above=0, free=True)
    save_total_limit: int = setting(2, "Checkpoints to keep, besides the best one.", at_least=1, free=True)
    keep_checkpoints: bool = setting(False, "Keep the checkpoints after the run has finished.", free=True)
    load_best_model_at_end: bool = setting(False, "Keep the model with the best validation score, not the last.")
    metric_for_best_model: str = setting(
        "f1", "f1 or exact_match of the main validation set, or SET_f1 of another. eval_ may stand in front."
    )
    early_stopping_patience: int | None = setting(
        None, "Stop after so many validations in a row without a better score.", at_least=1, free=True
    )
    eval_steps: int | None = setting(
        None, "Validate every so many steps. Default: each epoch if the best score is tracked.", at_least=1, free=True
    )
    eval_epochs: int | None = setting(None, "The same in epochs.", at_least=1, free=True)
    logging_steps: int = setting(10, "Log every so many steps.", at_least=1, free=True)
    run_name: str | None = setting(None, "The name in W&B. Default: that of the run's folder.", free=True)
    log_predictions: bool = setting(
        False, "Send W&B a table of validation questions, with their passages and answers.", free=True
    )

    @property
    def tracks_best(self) -> bool:
        return self.load_best_model_at_end or self.early_stopping_patience is not None

    @property
    def validates_in_training(self) -> bool:
        return bool(self.eval_steps or self.eval_epochs or self.tracks_best)

    def deciding_score(self) -> tuple[str | None, str]:
        """The name of the validation set, or None for the main one, and of its score."""
        if found := re.fullmatch(r"(?:eval_)?(?:(.+?)_)??(f1|exact_match|exact)", self.metric_for_best_model):
            return found[1], "f1" if found[2] == "f1" else "exact_match"
        raise UserError(f"--metric_for_best_model must end in f1 or exact_match, not {self.metric_for_best_model!r}.")


@dataclass(frozen=True, kw_only=True)
class AnswerSettings(Group):
    """Answers"""

    scoring: Scoring | None = setting(None, "How the spans are ranked. Default: the head's choice.")
    ilf_mu: float = setting(0.1, "The weight of the length penalty in ilf and linear.", at_least=0)
    n_best_size: int = setting(20, "Starts and ends tried per window, and candidates kept.", at_least=1)
    max_answer_length: int = setting(64, "The most tokens in an answer.", at_least=1)
    null_score_diff_threshold: float = setting(0.0, "Abstain when no answer leads the best span by more than this.")
    min_confidence: float = setting(0.0, "Abstain when the answer's confidence is below this.", at_least=0, at_most=1)
    xlrc_carry: bool = setting(
        False, "Answer each translation too, and weigh those answers in. In training, their labels add a loss."
    )
    xlrc_carry_weight: float = setting(
        WHOLE_GATE,
        "How far those answers count. The default takes the gate as it is, and 0 leaves them out.",
        at_least=0,
    )
    xlrc_carry_floor: float = setting(
        0.26, "A translation that is less like its passage than this does not count.", at_least=0, at_most=1
    )
    # The numbers of each language's gate, where they have been fitted. They are the model's, and no flag sets them.
    gates: dict[str, list[float]] = field(default_factory=dict, compare=False)
    within_blocks: bool = field(default=False, compare=False)  # no answer crosses a blank line. It is never stored

    def stored(self) -> dict[str, Any]:
        return self.values() | ({"gates": self.gates} if self.gates else {})


@dataclass(frozen=True, kw_only=True)
class MetricSettings(Group):
    """Scores"""

    metric: Metric = setting("auto", "The scorer. auto chooses by the data, and logs its choice.")
    language: str | None = setting(
        None, "The language of the answers, such as de. Makes auto choose mlqa, or korquad for ko."
    )


GROUPS = (
    EncoderSettings,
    HeadSettings,
    *HEAD_GROUPS,
    DataSettings,
    WindowSettings,
    TrainingSettings,
    TechniqueSettings,
    *TECHNIQUE_GROUPS,
    OutputSettings,
    AnswerSettings,
    MetricSettings,
)


@dataclass(frozen=True, kw_only=True)
class Settings(
    MetricSettings,
    AnswerSettings,
    OutputSettings,
    TechniqueSettings,
    TrainingSettings,
    WindowSettings,
    DataSettings,
    HeadSettings,
    EncoderSettings,
):
    """All that a training run depends on. `docs/settings.md` lists the fields."""

    @classmethod
    def home_of(cls, name: str, values: dict[str, Any]) -> str:
        may_be_a_techniques = name in TECHNIQUE_FIELDS or (values.get("techniques") and name not in HEAD_FIELDS)
        return "technique_options" if may_be_a_techniques else "head_options"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """A technique's setting, or else a head's."""
            if name in vars(self).get("technique_options", ()):
                return self.technique_options[name]
            return TECHNIQUE_FIELDS[name].default if name in TECHNIQUE_FIELDS else super().__getattr__(name)

    def check_complete(self) -> None:
        """Refuses settings that are each valid but do not make a run together."""
        validates = self.validation_file or self.validation_fraction or self.dataset_name
        deciding = self.deciding_score()[0]
        twice = [name for name in self.test_files if name in (self.validation_file or [UNNAMED])]
        has_labels = self.train_file or self.dataset_name
        faults = {
            "--model_name_or_path is required.": not self.model_name_or_path,
            "--output_dir is required.": not self.output_dir,
            "Pass --train_file or --dataset_name.": not has_labels and not self.unlabelled_file,
            "--validation_fraction holds out labelled questions, and there are none. A teacher's answers are never "
            "scored. Pass --train_file or --validation_file.": self.validation_fraction and not has_labels,
            "Pass --train_file or --dataset_name, not both.": self.train_file and self.dataset_name,
            "Pass --validation_file or --validation_fraction, not both.": (
                self.validation_file and self.validation_fraction
            ),
            "Validating in training, keeping the best model and stopping early need --validation_file or "
            "--validation_fraction.": self.validates_in_training and not validates,
            f"--metric_for_best_model names the set {deciding}, which --validation_file does not.": (
                deciding and deciding not in (self.validation_file or [UNNAMED])
            ),
            "--validation_translations needs --validation_file. Held-out articles use --train_translations.": (
                self.validation_translations and not (self.validation_file or self.dataset_name)
            ),
            "--test_translations needs --test_file.": self.test_translations and not self.test_file,
            f"--validation_file: the name {', '.join(twice)} belongs to --test_file. Choose another.": twice,
        }
        for name, item in (self.declared() | TECHNIQUE_FIELDS).items():
            is_given = name in self.technique_options or (name in vars(self) and getattr(self, name) != item.default)
            if (switch := item.metadata.get("needs")) and is_given and not getattr(self, switch):
                faults[f"--{name} does nothing without --{switch}. Pass that too, or leave it out."] = True
        for message, found in faults.items():
            if found:
                raise UserError(message)
