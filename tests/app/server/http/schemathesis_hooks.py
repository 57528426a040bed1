"""Has schemathesis send random bytes in the media types that it does not know."""

import schemathesis

from treevault.client.wire import FRAMES
from treevault.formats import FORMATS

binary = [format.media_type for format in FORMATS.values() if format.name != "json"]
schemathesis.serializer.alias([FRAMES, *binary], "application/octet-stream")
