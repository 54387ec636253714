"""RE2's regular expressions, matched in time linear in the text: also with groups, and also for all matches.

A pass from the end of the text finds, for each position, which characters of the pattern could lead from
there to a match. A walk from the start then takes the first choice that can, and so never goes back. This is
greedy matching after Frisch and Cardelli.
"""
