"""What `import tutel` finds first. It gives way to the adapter."""

import sys

from moe_integrations.tutel import install

del sys.modules[__name__]
install()
