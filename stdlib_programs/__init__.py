"""The shipped programs, and the plain modules that they import.

They run in the VM, not in this interpreter: in a program, `from stdlib_programs import goal` gives the
entry point of goal.program.py, and `from stdlib_programs.goal import Result` its other names.
"""
