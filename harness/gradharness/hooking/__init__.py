"""What the backends' hooks are built from: patching, and the recorder that they report to."""
