"""What cyberine asks of the operating system: processes, locks, logs and directories."""
