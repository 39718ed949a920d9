"""From files to token ids: sources, readers, shapes, chat templates, the token cache and the order of rows."""

from common.data.chat.chat import Chat
from common.data.groups import Group, Response
from common.data.loading import load_data
from common.data.order import Order, in_batches, order_of
from common.data.rows import Data, Rows, show_examples
