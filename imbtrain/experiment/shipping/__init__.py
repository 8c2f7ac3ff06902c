"""What a trained run can do without training again."""
