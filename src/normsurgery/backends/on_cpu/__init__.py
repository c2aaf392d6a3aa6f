"""The torch backend on a CPU: C++ kernels where they can be built, and `on_torch` for the rest.

The kernels use no torch headers, so one build serves every torch version. They are frozen: on a CPU, a new feature
runs on torch's operators.
"""
