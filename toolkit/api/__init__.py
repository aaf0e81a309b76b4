"""The public functions, which the commands call. Each imports its heavy dependencies only when it is called."""
