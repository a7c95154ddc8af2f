"""Invoices, tax and due dates."""
