"""`audit`: whether surgery is safe for one model, from a handful of passes over one batch."""

from normsurgery.auditing.report import AuditReport, Comparison, NormAudit
from normsurgery.auditing.search import audit

__all__ = ["AuditReport", "Comparison", "NormAudit", "audit"]
