"""A run's data as token ids, checked against its model, and what the user is told of it. It needs no weights."""

import math
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..console import counted, say, warn
from ..dataset.chat.labels import WITH_REASONING, Labeller
from ..dataset.identity import Facts
from ..dataset.packing import pack_sequences, saved_by_sharing
from ..dataset.read.bad_rows import BAD_ROW
from ..dataset.read.corpus import Corpus
from ..dataset.read.kept import KEPT_ROWS, keep_rows
from ..dataset.splits import why_little_is_held_out
from ..dataset.training_data import Batches, TrainingData
from ..errors import UserError
from ..families import hub
from ..modeling.twins import twin_folder
from ..planner.architecture import Architecture
from ..planner.timing import Workload
from ..runs.run import Run
from ..runs.trained_tasks import TrainedTasks
from ..settings.recipes import READING_OPTIONS, starting_weights
from ..settings.schema import DataSettings, Settings, flag_for
from .identity import IdentityTraining
from .replay import Replay

_FEW_STEPS, _ENOUGH_STEPS = 10, 30
_SHORTEST_LIMIT = 1024  # a run that has no room for this is refused, and not cut short


def with_real_base(settings: Settings) -> Settings:
    """`base_model` then names the weights that are loaded: an earlier run's, a twin's, or its own."""
    if weights := starting_weights(settings):
        return settings.replace(base_model=weights, tiny=False)
    return settings.replace(base_model=str(twin_folder(settings.model))) if settings.tiny else settings


def following_the_data(settings: Settings, corpus: Corpus, config: Any, fitting: int | None = None) -> Settings:
    """Without --max-seq-length, conversations are kept whole, up to the model's context and `fitting` tokens."""
    if "max_seq_length" in settings.explicit:
        return settings
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or settings.max_seq_length
    limit = min(max(corpus.most_tokens, settings.max_seq_length), context, max(fitting or context, _SHORTEST_LIMIT))
    if limit == settings.max_seq_length:
        return settings
    return settings.replace(max_seq_length=limit, document_tokens=settings.document_window)


def labeller_for(settings: Settings, corpus: Corpus, config: Any) -> tuple[Settings, Labeller]:
    """An agent's logs need a template with a place for tools. If the model's has none, a bundled one is taken."""
    labeller = Labeller.for_run(settings, config)
    if corpus.summary.logged_calls and not settings.chat_template and labeller.drops_tools:
        say(f"The model's chat template has no place for tool calls, so this uses {labeller.bundled_template}.")
        settings = settings.replace(chat_template=Path(labeller.bundled_template))
        labeller = Labeller.for_run(settings, config)
    return settings, labeller


def prepare(settings: Settings, corpus: Corpus, architecture: Architecture, fitting: int | None) -> "PreparedData":
    """A run's data, or its tasks. `fitting` is the longest sequence that the hardware has room for."""
    if not settings.tasks:
        return PreparedData(settings, corpus, architecture, fitting)
    from .on_tasks import PreparedTasks

    return PreparedTasks(settings, corpus, fitting)


class PreparedData:
    """The tokenized data, with the identity set if it is asked for. In its `settings`, the base is the real one."""

    def __init__(self, asked: Settings, corpus: Corpus, architecture: Architecture, fitting: int | None = None) -> None:
        """`fitting` is the longest sequence that the hardware has room for, if that is known."""
        settings = with_real_base(asked).replace(objective=corpus.objective)
        if settings.objective == "dpo" and "lora_dropout" not in settings.explicit:  # as in TRL; it saves a pass
            settings = settings.replace(lora_dropout=0.0)
        if "dpo_beta" in settings.explicit and settings.objective != "dpo":
            raise UserError("--dpo-beta has no effect, since the data has no preference pairs. Leave it out.")
        self.base_weights = starting_weights(asked)
        self.config = hub.load_config(settings.base_model, settings.trust_remote_code)
        usual_length = settings.max_seq_length
        settings = following_the_data(settings, corpus, self.config, fitting)
        settings, labeller = labeller_for(settings, corpus, self.config)
        self.data = TrainingData(corpus, labeller, settings)
        self.identity = None
        if settings.identity:
            origin = asked.base_model if self.base_weights else settings.base_model
            facts = Facts.of(settings.identity, settings.maker, origin, self.config, architecture.total_parameters)
            self.identity = IdentityTraining(settings, facts, self.data)
        self.replay = None
        if self.identity and settings.replay != 0:
            self.replay = self.identity.replay()
        elif settings.replay:
            self.replay = Replay.as_a_share(self.data, settings)
        if (
            settings.max_seq_length != usual_length
            and self.data.is_whole
            and max(self.data.tally.turn_lengths, default=0) <= settings.max_seq_length
        ):
            needed = max(self.longest, min(usual_length, settings.max_seq_length))
            settings = settings.replace(max_seq_length=needed)
        self.settings = settings
        announce(self.data, settings)
        if settings.max_seq_length != usual_length:
            say(
                f"The length follows the data: up to {settings.max_seq_length:,} tokens. --max-seq-length sets another."
            )
        self._check_model_takes_the_data()

    @property
    def longest(self) -> int:
        return max(self.data.longest, self.replay.longest if self.replay else 0)

    @property
    def trained_tasks(self) -> TrainedTasks:
        """Those at which its rows are tries."""
        return TrainedTasks(frozenset(self.data.corpus.summary.tried_tasks))

    def summary(self) -> dict[str, Any]:
        """For the run's record."""
        return self.data.summary()

    def workload(self) -> Workload:
        settings, rows = self.settings, self.data.count("train") + len(self.replay or ())
        if self.identity:
            settings = self.identity.adjusted(rows)
        steps = [batch.sequences for batch in Batches(self.data, settings).look_ahead(8 if self.data.is_whole else 1)]
        shared = saved_by_sharing(steps, settings.ranks, settings.pack_tokens or sys.maxsize)
        depths = [pack.positions for step in steps for pack in pack_sequences(step, sys.maxsize)]
        conversations = settings.max_steps * settings.global_batch if settings.max_steps else settings.epochs * rows
        depth = float(np.concatenate(depths).mean()) if depths else None
        return Workload(conversations, self.data.mean_tokens, shared, depth)

    def warn_of_a_short_run(self) -> None:
        """Of too few steps to learn from, or a last step whose few rows would count as much as a full one."""
        rows = self.data.count("train") + len(self.replay or ())
        settings = self.identity.adjusted(rows) if self.identity else self.settings
        batch, ranks = settings.global_batch, settings.ranks
        per_epoch, last = math.ceil(rows / batch), rows % batch
        steps = settings.max_steps or settings.epochs * per_epoch
        last_is_small = rows > batch and 0 < last <= batch / 4
        last_matters = per_epoch <= steps and per_epoch < _ENOUGH_STEPS
        if steps < _FEW_STEPS and not settings.max_steps:
            smaller = max(rows * settings.epochs // (_ENOUGH_STEPS * ranks), 1)
            remedy = f"--batch-size {smaller} --grad-accum 1, " if smaller * ranks < batch else ""
            warn(
                f"This run has only {counted(steps, 'step')}, from which a model learns little. "
                f"Pass {remedy}more --epochs, or more data."
            )
        elif last_is_small and last_matters:
            # The nearest size of which an epoch's last step lacks a quarter at most.
            filled = [size for size in range(ranks, 2 * batch, ranks) if -rows % size <= size / 4]
            nearest = min(filled, key=lambda size: abs(size - batch), default=ranks)
            warn(
                f"An epoch's last step has only {last} of {batch} conversations, and moves the weights as far as a "
                f"full one. --batch-size {nearest // ranks} --grad-accum 1 would fill it."
            )

    def report_late_counts(self, run: Run) -> None:
        """Large data is tokenized step by step, so what it lost is known only at the end."""
        if not self.data.is_whole:
            say(f"Counted over the {self.data.summary()['tokenized']:,} conversations that were tokenized:")
            announce_losses(self.data, self.settings)
            self.list_bad_rows(run)

    def keep_rows(self, run: Run) -> None:
        """In the run's folder, unless they came from there. So are its tasks, which `eval` leaves out."""
        corpus = self.data.corpus
        if corpus.sources and not (corpus.own_splits and (run.folder / KEPT_ROWS).exists()):
            run.keep_rows(partial(keep_rows, corpus, self.data.items))
        self.trained_tasks.write(run, TrainedTasks.of(self.settings.from_run))

    def list_bad_rows(self, run: Run) -> None:
        if BAD_ROW in self.data.summary()["dropped"]:
            run.write_bad_rows(self.data.bad_rows())
            say(f"The skipped rows, with their reasons, are in {run.folder / 'bad_rows.jsonl'}")

    def save_tokenizer(self, folder: Path) -> None:
        """With the template that was trained, and the tokens at which the result stops."""
        labeller = self.data.labeller
        labeller.tokenizer.save_pretrained(folder)
        if not labeller.has_seen_chats:
            return
        generation = hub.load_generation_config(self.settings.base_model, self.config)
        stop_ids = labeller.template.stop_ids
        if stop_ids[0] not in labeller.model_stop_ids:
            stop = labeller.tokenizer.convert_ids_to_tokens(stop_ids[0])
            say(f"The base model does not stop at {stop}, as answers now do. Serve with the run's generation config.")
        generation.eos_token_id = stop_ids
        generation._from_model_config = False  # or transformers would rebuild it from the base's config
        generation.to_json_file(folder / "generation_config.json")

    def _check_model_takes_the_data(self) -> None:
        text_config, labeller, longest = self.config.get_text_config(), self.data.labeller, self.data.longest
        context = getattr(text_config, "max_position_embeddings", None)
        if context and longest > context:
            raise UserError(
                f"The base model reads at most {context:,} tokens, and sequences reach {longest:,}. "
                f"Pass --max-seq-length {context}."
            )
        if labeller.has_seen_chats and max(labeller.template.control_ids) >= text_config.vocab_size:
            raise UserError(
                "The chat template uses tokens that the tokenizer has and the model's embeddings lack. "
                "Resize the model with resize_token_embeddings and save it, or pass another --chat-template."
            )


_COLUMNS_NAMED = 12


def announce(data: TrainingData, settings: DataSettings) -> None:
    """Tells the user what became of the data."""
    summary = data.summary()
    if settings.data:
        shapes = ", ".join(data.corpus.summary.shapes)
        say(f"Read {counted(summary['rows'], 'row')} ({shapes}), and kept {summary['conversations']:,}.")
        announce_findings(data.corpus, settings)
    counts = [f"{summary[split]:,} {split}" for split in ("train", "validation", "test") if summary[split]]
    say(f"Conversations: {', '.join(counts)}.")
    if data.corpus.objective == "dpo":
        say("They are preference pairs, so the objective is DPO. --objective sft trains the chosen answers instead.")
    if not data.is_whole:
        say(f"Tokenized a sample of {summary['tokenized']:,}. The rest is tokenized, and counted, as its step comes.")
        lengths = data.estimated_turn_lengths()
        if too_long := int((lengths > settings.max_seq_length).sum()):
            warn(
                f"By that sample, about {too_long:,} of {len(lengths):,} turns are too long for "
                f"{settings.max_seq_length:,} tokens, and will be left out. check-data counts them exactly."
            )
    announce_losses(data, settings)
    if cause := why_little_is_held_out(data.corpus, {split: data.count(split) for split in data.items}, settings):
        say(cause)
    if settings.stage == "thinking" and WITH_REASONING not in summary["notes"]:
        warn("--stage thinking trains reasoning, and no kept row has any. Only answers will be trained.")


def announce_findings(corpus: Corpus, settings: DataSettings) -> None:
    """Names what reading the files found: what happened in sessions, unread columns, doubtful rows, and secrets."""
    columns, summary = corpus.unread_columns, corpus.summary
    if settings.new_since:
        carried = [name for name in ("data", *READING_OPTIONS, "replay") if name not in settings.explicit]
        flags = [flag_for(name) for name in carried if getattr(settings, name) != Settings.model_fields[name].default]
        as_before = f" As in that run: {', '.join(flags)}." if flags else ""
        new_turns = counted(int(corpus.turns_in_use().sum()), "turn")
        say(f"Only what {settings.new_since} did not read is used: {new_turns}.{as_before}")
    if sessions := summary.sessions:
        say(
            f"In {counted(sessions['sessions'], 'session')}: {counted(sessions['failed_calls'], 'failed call')}, "
            f"{counted(sessions['refusals'], 'refusal')} and {counted(sessions['interruptions'], 'interruption')}. "
            "--where selects sessions, as in failed_calls=0."
        )
    if columns:
        more = f" and {len(columns) - _COLUMNS_NAMED:,} more" if len(columns) > _COLUMNS_NAMED else ""
        say(f"Columns that are not read: {', '.join(columns[:_COLUMNS_NAMED])}{more}. --column FIELD=COLUMN reads one.")
    for warning in summary.warnings:
        warn(warning)
    if summary.secrets:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in summary.secrets.most_common())
        removed = summary.secrets.total() - summary.kept_secrets
        say(f"Secrets found: {kinds}. {removed:,} of them are redacted or dropped. The first are in:")
        for place in summary.secret_places:
            say(f"  {place}")
    if summary.personal_data:
        say(f"Replaced by stand-ins: {', '.join(f'{n:,} {kind}' for kind, n in summary.personal_data.items())}.")
    if summary.kept_secrets:
        warn(
            f"{counted(summary.kept_secrets, 'secret')} kept in the data. A model repeats what it is trained on: "
            "--secrets redact replaces them, and --secrets drop leaves their rows out."
        )


def announce_losses(data: TrainingData, settings: DataSettings) -> None:
    """Counts the rows and turns that were dropped or changed."""
    summary = data.summary()
    for reason, count in summary["dropped"].items():
        say(f"  {counted(count, 'row')} dropped: {reason}")
    for note, count in summary["notes"].items():
        say(f"  {note}: {count:,}")
    if advice := data.tally.length_advice(settings.max_seq_length):
        warn(advice)
