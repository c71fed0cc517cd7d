def most_days():
    return 45
