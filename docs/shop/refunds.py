from limits import most_days


def can_refund(days):
    return days <= most_days()
