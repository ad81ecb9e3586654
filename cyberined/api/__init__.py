"""What the front ends can ask for: submitting, controlling and cleaning up runs."""
