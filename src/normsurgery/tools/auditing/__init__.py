"""`audit`: whether surgery is safe for one model, from a handful of passes over one batch."""

from normsurgery.tools.auditing.report import AuditReport, Comparison, NormAudit
from normsurgery.tools.auditing.search import audit

__all__ = ["AuditReport", "Comparison", "NormAudit", "audit"]
