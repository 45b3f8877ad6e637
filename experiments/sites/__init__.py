"""What the audit finds at sites whose truth is known."""
