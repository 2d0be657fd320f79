"""Views of a result: matplotlib figures, and the page that is a run's report and a notebook's explorer.

What is drawn follows from the shapes and names of a result's variables, so nothing here knows a study. A study that
needs figures and sentences of its own hands them in as a `figures.StudyPage`.
"""
