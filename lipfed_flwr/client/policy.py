"""What may leave a site, and which runs it refuses. `Site` passes every reply through here."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from lipfed_flwr.client.node_config import SPLIT_KEYS, NodeConfig
from lipfed_flwr.config import catalog
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.private_training import check_can_train_privately
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import InputError, RefusalError
from lipfed_flwr.core.extras import require_extra
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.requests import Prepare, Request, Score
from lipfed_flwr.core.types import Floats
from lipfed_flwr.data.survey import ColumnProfile, Kind, Survey
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.tally import edges_to_send
from lipfed_flwr.privacy.budget import Budget
from lipfed_flwr.privacy.laplace import Noise, SecureNoise, SeededNoise
from lipfed_flwr.privacy.ledger import Ledger
from lipfed_flwr.privacy.replies import Named, Prepared, Reply, Scored, Surveyed, Validated
from lipfed_flwr.storage import migrations

Sent = TypeVar("Sent", bound=Reply)
_LEDGER = "ledger.json"
_TOO_MANY_FOR_CODES = 20


@dataclass(frozen=True)
class Policy:
    """A site's rules in one run or audit. `failures.py` words the errors that it lets through."""

    node: NodeConfig | None
    """None in a simulation, whose server has the data itself."""
    budget: Budget | None = None
    """With one, statistics of the training rows leave only with noise, and through the ledger."""
    hide_below: int = 0
    """The fewest people that a named value or a described group may have."""

    @classmethod
    def for_audit(cls, node: NodeConfig, asked: Settings) -> Self:
        if node.limit:
            raise RefusalError(
                "it has a dp-limit, and an audit's counts are exact. To take part, start it without one."
            )
        return cls(node, hide_below=node.fewest_people(asked))

    @classmethod
    def for_run(cls, node: NodeConfig | None, asked: Settings, run: str) -> Self:
        """`asked` are the server's settings, before the node has applied its own."""
        fewest = node.fewest_people(asked) if node else asked.hide_below
        policy = cls(node, Budget.of(asked), fewest)
        if node:
            _check_privacy(node, asked)
        if asked.dp_model_epsilon:
            check_can_train_privately(asked)
            require_extra("dp", "dp-model-epsilon")
        if asked.sensitivity and policy.score_bins in (0, 1):
            raise RefusalError(
                "it sends no bins of scores, so threshold cannot aim at a sensitivity. Give "
                "threshold a probability, or ask the node's operator to raise score-bins."
            )
        if policy.budget and asked.patience:
            raise RefusalError("with privacy on it sends no validation loss. Leave out patience.")
        if policy.budget and node:
            SecureNoise()  # which refuses if the node lacks OpenDP
            policy.ledger(run, node.folder).check_whole_run_fits()
        return policy

    def check_held_out(self, request: Request) -> None:
        if not isinstance(request, Prepare | Score):
            raise RefusalError("it is held out, so it only scores the model.")
        if self.node and self.node.limit:
            raise RefusalError(
                "it has a dp-limit, and a held-out site gives exact counts on all its rows. Hold out "
                "other sites (hold-out-sites)."
            )

    @property
    def trains_privately(self) -> bool:
        return bool(self.budget and self.budget.model)

    @property
    def score_bins(self) -> int | None:
        """The most bins of scores that leave, if there is a limit."""
        return 0 if self.budget else self.node.score_bins if self.node else None

    def score_edges(self, layout: Layout) -> Floats | None:
        return edges_to_send(layout, self.score_bins)

    @property
    def sends_resamples(self) -> bool:
        return not (self.budget or self.node)

    def ledger(self, run: str, client_folder: Path) -> Ledger:
        """A node has one ledger for all its runs. A simulated client's ends with the run."""
        assert self.budget is not None
        folder, limit = (self.node.folder, self.node.limit) if self.node else (client_folder, None)
        return Ledger(folder / _LEDGER, run, self.budget, limit, migrations.ledger)

    def noise(self, seed: int, client: int) -> Noise:
        return SecureNoise() if self.node else SeededNoise(seed, client)

    def passed(self, reply: Sent) -> Sent:
        """Take out of a reply what has to stay at the site."""
        if isinstance(reply, Named) and self.score_bins == 0:
            reply.names.span = None
        match reply:
            case Surveyed():
                self._thin_out(reply.survey)
            case Named() | Prepared():
                # Problems hold exact counts. A simulation's server has found the same ones itself.
                are_sent = self.node and not self.budget
                reply.problems = self._told(reply.problems) if are_sent else []
            case Validated() if self.budget:
                reply.loss = None
            case Scored(site=site) if site and self.budget:
                site.notes = {}  # they follow from all records
        return reply

    @contextmanager
    def guarding_errors(self) -> Iterator[None]:
        """A private node keeps even the counts and line numbers of an error to itself."""
        try:
            yield
        except InputError as error:
            if self.budget:
                error.sendable = None
            raise

    def _told(self, problems: list[Problem]) -> list[Problem]:
        return [problem.without_cells(self.hide_below) for problem in problems]

    def _thin_out(self, survey: Survey) -> None:
        for problem in survey.problems:
            logging.getLogger("flwr").info("%s", problem)
        survey.problems = self._told(survey.problems)
        if self.budget:  # in a file without a header they would be a record
            survey.column_names = []
        if survey.profile:
            survey.profile.source = f"Site {survey.site}"
            for column in filter(_has_bad_cells, survey.profile.columns.values()):
                column.categories.clear()


def _has_bad_cells(column: ColumnProfile) -> bool:
    """Tell text among measurements. It is refused later, so no category has to be named."""
    values, texts = max(column.kinds[Kind.NUMBER], column.kinds[Kind.DATE]), column.kinds[Kind.TEXT]
    are_measured = column.numbers and (not column.is_whole or column.distinct > _TOO_MANY_FOR_CODES)
    are_most = values > max(texts, _TOO_MANY_FOR_CODES)
    return bool(texts and are_most and are_measured and not column.may_be_lists)


def _check_privacy(node: NodeConfig, asked: Settings) -> None:
    dataset = catalog.DATASETS[asked.dataset]
    if node.limit and not asked.is_private:
        raise RefusalError(
            f"it has a dp-limit of {node.limit.epsilon:g}, so it takes part in private runs alone. "
            "Set dp-total-epsilon or dp-epsilon."
        )
    if node.limit and node.limit.covers_model and not asked.dp_model_epsilon:
        raise RefusalError(
            "it has a dp-limit, and the run's model updates are not private. Set dp-model-epsilon. "
            'If the limit is for the statistics alone, put in node.toml: dp-limit-covers = "statistics"'
        )
    if node.limit and asked.evaluate_on == "validation":
        raise RefusalError(
            "it has a dp-limit, and validation scores are exact statistics of records that "
            "other runs train on. Set evaluate-on to test."
        )
    if asked.is_private and asked.noise_std and not dataset.is_public:
        # A record's noise follows from its position, so one more record would change them all.
        raise RefusalError("noise-std cannot be used with privacy on. Leave it out.")
    if asked.is_private and "folds" in dataset.takes:
        _check_fixes_split(node, asked)


def _check_fixes_split(node: NodeConfig, asked: Settings) -> None:
    """A server that could move a row to the test side would get exact counts on it."""
    names = [*SPLIT_KEYS]
    if node.id_column or node.split_column or node.test_after:  # these decide their cells
        names += ["columns", "sheet", "encoding"] if not node.limit else []
        names += ["date_order", "decimal"] if node.test_after else []
    for name in names:
        if getattr(asked, name) not in (getattr(node, name), Settings.model_fields[name].default):
            raise RefusalError(
                f"with privacy on the node alone fixes its split, and its --node-config does not "
                f"have the run's {spelled(name)}. Set it there, or leave it out of the run."
            )
