def tidy(row):
    print("tidying", row["id"])
    return {"id": row["id"], "gold": row["gold"], "sentence": row["prompt"] + row["draft_text"].strip()}
