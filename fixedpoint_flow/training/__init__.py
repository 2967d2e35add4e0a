"""The one training loop, and the pipeline that takes it from teacher to student."""
