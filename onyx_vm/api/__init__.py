"""The functions that programs call. They run in the guest, and ask the host for every effect."""
