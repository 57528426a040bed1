"""How the processes of one job talk to each other, through the job's own key-value store.

Start with `meeting.py`, which makes a save or a load collective, over the board of `board.py`.
`claims.py` and `choice.py` keep ranks consistent in saves and loads that are not collective.
"""
