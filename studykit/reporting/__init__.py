"""Presentation: sentences, tables, plots and pages. The layers below it use only typed values."""
