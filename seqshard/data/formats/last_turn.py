"""`data.last_turn_only`: of a chat, learn only the reply to the user's last message."""

from dataclasses import dataclass, replace

from seqshard.data.files.records import Record
from seqshard.data.formats.messages import Conversation
from seqshard.data.formats.sft import Sample, Schema
from seqshard.errors import SampleError

_SHORTENED = "have earlier turns of the assistant's, which data.last_turn_only keeps as context."
NO_CHAT = "are plain text or token ids, which have no turns. data.last_turn_only leaves them as they are."


@dataclass(frozen=True)
class LastTurnSchema(Schema):
    """The reply includes the tool calls that lead to its answer. Without them, the model would unlearn calling."""

    def read(self, record: Record, vision: bool) -> tuple[str, Sample]:
        name, sample = super().read(record, vision)
        if not isinstance(sample, Conversation):
            return name, replace(sample, notes=(*sample.notes, NO_CHAT))
        roles = [message["role"] for message in sample.messages]
        answers = [at for at, role in enumerate(roles) if role == "assistant"]
        asked = max((at for at in range(answers[-1]) if roles[at] == "user"), default=0)
        if not (earlier := {at for at in answers if at < asked} - sample.unlearned):
            return name, sample
        if len(unlearned := sample.unlearned | earlier) == len(answers):
            raise SampleError("its last turn is marked as not learned, and data.last_turn_only learns no other")
        return name, replace(sample, unlearned=unlearned, notes=(*sample.notes, _SHORTENED))
