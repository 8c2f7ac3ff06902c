"""Route support tickets by their text, where missing a case of fraud is costly.

Run examples/make_tables.py first.
"""

import pandas as pd

import imbtrain as it

tickets = pd.read_csv("data/tickets.csv")
actions = {
    "delivery": {"delivery": 0, "billing": 1, "fraud": 20},
    "billing": {"delivery": 1, "billing": 0, "fraud": 20},
    "fraud": {"delivery": 2, "billing": 2, "fraud": 0},
}
model = it.ImbalancedClassifier(data={"text": "body", "target": "team"}, costs={"actions": actions})
model.fit(tickets)

# None of these is worded like a training row.
new = pd.DataFrame({"body": ["A thief stole my password.", "The courier lost the package."]})
scored = model.run_.predict(new, carry=["body"])
print(scored[["body", "decision"]])
print(f"Chance of fraud for the thief: {scored.p_fraud[0]:.3f}")
print(f"Chance of fraud for the courier: {scored.p_fraud[1]:.3f}")
