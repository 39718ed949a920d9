"""Whether a teacher can read its student's token ids: the two must share a tokenizer and an end-of-turn token."""

from itertools import zip_longest

from common.data import Chat
from common.data.formats.turns import Unusable
from common.data.images.tokens import ImageTokens
from common.hub import ModelSource
from common.messages import Stop, require, say
from common.model.selfcheck import PROBE_TEXT

_TOKENIZER_TEXT = f"{PROBE_TEXT}It was 1,234.56 km.\n\n    def f(x):\n\treturn 'Café'"


def require_same_tokenizer(student: ModelSource, teacher: ModelSource) -> None:
    """Stop unless the tokenizers agree on the student's ids, and split a text alike. The teacher's may be larger."""
    difference = _vocabulary_difference(student, teacher) or _splitting_difference(student, teacher)
    if difference:
        raise Stop(
            f"The teacher {teacher.name} has another tokenizer than {student.name}: {difference}. "
            "Choose one with the same."
        )


def _vocabulary_difference(student: ModelSource, teacher: ModelSource) -> str | None:
    student_tokens = _tokens_by_id(student)
    teacher_tokens = _tokens_by_id(teacher)
    differing_ids = [index for index, token in student_tokens.items() if teacher_tokens.get(index) != token]
    if not differing_ids:
        return None
    index = min(differing_ids)
    to_teacher = repr(teacher_tokens[index]) if index in teacher_tokens else "no token"
    return f"id {index} is {student_tokens[index]!r} to the student, and {to_teacher} to the teacher"


def _tokens_by_id(source: ModelSource) -> dict[int, str]:
    return {index: token for token, index in source.tokenizer.get_vocab().items()}


def _splitting_difference(student: ModelSource, teacher: ModelSource) -> str | None:
    student_tokens = student.tokenizer.tokenize(_TOKENIZER_TEXT)
    teacher_tokens = teacher.tokenizer.tokenize(_TOKENIZER_TEXT)
    for student_token, teacher_token in zip_longest(student_tokens, teacher_tokens):
        if student_token != teacher_token:
            return f"where the student reads {student_token!r}, the teacher reads {teacher_token!r}"
    return None


def require_same_expansion(student_chat: Chat, teacher: ModelSource) -> None:
    """The teacher reads the student's ids, so it must give an image as many tokens, and frame them alike."""
    digest = teacher.largest_image
    if not digest:
        return
    for_student = student_chat.images.expansion(digest)
    for_teacher = ImageTokens(teacher).expansion(digest)
    require(
        for_teacher == for_student,
        f"The teacher {teacher.name} writes an image as {for_teacher.tokens} tokens, and the student as "
        f"{for_student.tokens}, or in another frame. Make them alike with --image-args, or choose another teacher.",
    )


def compare_templates(student_chat: Chat, teacher: ModelSource) -> None:
    """Stop if student and teacher end a turn differently, and report any other difference in their chat templates.

    The teacher reads the student's ids, and so the student's chat template.
    """
    teacher_chat = Chat(teacher)
    flag_value = _template_flag_value(teacher_chat, teacher)
    require(
        teacher_chat.end_of_turn == student_chat.end_of_turn,
        f"The teacher ends a turn with {teacher_chat.end_of_turn!r}, and the student with "
        f"{student_chat.end_of_turn!r}, so the student would unlearn how to stop. Give both the teacher's format, with "
        f"--chat-template {flag_value}, or choose another teacher.",
    )
    teacher_format = _example_chat(teacher_chat)
    student_format = _example_chat(student_chat)
    if teacher_format != student_format:
        say(
            f"The teacher has another chat template: it expects {teacher_format}, "
            f"and is shown the student's {student_format}."
        )


def _template_flag_value(teacher_chat: Chat, teacher: ModelSource) -> str:
    """The value of --chat-template that gives the student the teacher's format."""
    template_file = teacher.file("chat_template.jinja")
    if teacher_chat.template is None:
        return "none"
    return str(template_file) if template_file.is_file() else "FILE"


def _example_chat(chat: Chat) -> str:
    """A two-turn chat as this template renders it, quoted for a message, or "raw text" if it cannot render one."""
    if not chat.template:
        return "raw text"
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
    try:
        return repr(chat.render(messages, None))
    except Unusable:
        return "raw text"
