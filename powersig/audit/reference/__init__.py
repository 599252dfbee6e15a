"""Enrolment: from recordings of honest work to a reference, tried on known training. See docs/decision.md."""
