"""The sections of the analyses in `trainer.analysis.models`. Table and column names are keys in `metrics.json`."""

import statistics

from trainer.analysis.models.friend_influence import FriendInfluenceResult
from trainer.analysis.models.hard_negatives import HardNegativesResult
from trainer.analysis.models.opinion_leaders import OpinionLeadersResult
from trainer.analysis.models.topics import TopicsResult
from trainer.report.sections import Plot, Section, Table

MAX_REVIEW_CHARACTERS = 400


def build_friend_influence_sections(result: FriendInfluenceResult) -> list[Section]:
    """Show the social fraction of the scores, and the most influential accounts."""
    group_table = [
        {
            "accounts followed": f"{group.min_followees} to {group.max_followees}",
            "users": group.user_count,
            "share from friends": group.mean_social_fraction,
        }
        for group in result.groups
    ]
    account_table = [
        {
            "account": account.user_id,
            "followers": account.follower_count,
            "interactions attributed": account.attributed_interactions,
        }
        for account in result.top_accounts
    ]
    note = (
        f"The model attributes {result.social_fraction:.1%} of all interactions to the accounts that users follow. "
        "It ignores time, so this is an association and not evidence of causation."
    )
    plot = Plot.from_table(group_table, "accounts followed", "mean fraction of scores", ["share from friends"], "bars")
    tables = {"share_from_friends": group_table, "most_influential": account_table}
    files = {"influence": result.influences}
    return [Section("Social influence", [note], tables, [plot], files, user_column="account")]


def build_hard_negative_sections(result: HardNegativesResult) -> list[Section]:
    """Show the similarity histogram beside the gradient curve."""
    summary = {
        "peak cosine": result.peak_cosine,
        "share of negatives above half the peak": result.hard_fraction,
        "their share of the gradient": result.hard_gradient_fraction,
    }
    note = (
        "The gradient of a negative at cosine s is proportional to sqrt(1 - s^2) exp(s / temperature). The cosines are "
        "between the exported embeddings of sampled items. Both curves are scaled to a maximum of 1."
    )
    series = {"negatives": result.relative_counts.tolist(), "gradient": result.relative_gradients.tolist()}
    plot = Plot("cosine", "relative magnitude", result.cosines.tolist(), series)
    return [Section("Hard negatives", [note], {"hard_negatives": [summary]}, [plot])]


def build_leader_sections(result: OpinionLeadersResult) -> list[Section]:
    """Show the leaders' coverage, influence and activity."""
    return [_build_coverage_section(result), _build_influence_section(result), _build_activity_section(result)]


def build_topic_sections(result: TopicsResult) -> list[Section]:
    """Show the topics, how they match the categories, and some representative reviews."""
    notes = ["An item's genre is its largest topic."]
    tables: dict[str, Table] = {"topics": result.topics.to_pylist()}
    if matches := result.category_matches:
        mean_f1 = statistics.fmean(match.f1 for match in matches)
        notes.append(f"Matched one-to-one with the categories, the genres have a mean F1 of {mean_f1:.3f}.")
        tables["genres"] = [{"topic": match.topic, "category": match.category, "f1": match.f1} for match in matches]
        tables["genres"].append({"topic": None, "category": "mean", "f1": mean_f1})
    review_table = [
        {"item": row["item"], "distance": row["distance"], "review": row["review"][:MAX_REVIEW_CHARACTERS]}
        for row in result.example_reviews.to_pylist()
    ]
    return [
        Section("Topics", notes, tables, files={"topics": result.topics, "genres": result.genres}),
        Section(
            "Representative reviews",
            ["For each of the most-reviewed items, the review whose topic distribution is nearest to the item's."],
            {"representative_reviews": review_table},
            files={"representative_reviews": result.representative_reviews},
        ),
    ]


def _build_coverage_section(result: OpinionLeadersResult) -> Section:
    table = [{"most-followed accounts": count, "share of users": value} for count, value in result.coverage.items()]
    opinions = ", ".join(f"{count:,} from {kind}s" for kind, count in result.opinion_counts.items() if count)
    note = (
        f"{result.covered_fraction:.1%} of the {result.other_user_count:,} other users follow at least one of the "
        f"{result.leader_count:,} leaders. The leaders' opinions: {opinions or 'none'}."
    )
    plot = Plot.from_table(table, "most-followed accounts", "fraction of users covered", ["share of users"], "log_line")
    return Section("Opinion leaders: coverage", [note], {"leader_coverage": table}, [plot])


def _build_influence_section(result: OpinionLeadersResult) -> Section:
    table = [
        {
            "rating": influence.rating,
            "followed": influence.followed_similarity,
            "not followed": influence.unfollowed_similarity,
            "follows": influence.follow_count,
        }
        for influence in result.influences
    ]
    note = (
        "The mean cosine similarity between a user's items and the items that a leader gave each rating. High ratings "
        "go to popular items, so compare with the leaders whom the user does not follow. This is a correlation: users "
        "also follow accounts whose preferences already match theirs."
    )
    plot = Plot.from_table(table, "rating", "mean cosine", ["followed", "not followed"], "bars")
    return Section("Opinion leaders: influence by rating", [note], {"leader_influence": table}, [plot])


def _build_activity_section(result: OpinionLeadersResult) -> Section:
    table = [
        {
            "activity": activity.kind,
            "leaders' mean": activity.leader_mean,
            "leaders' median": activity.leader_median,
            "others' mean": activity.other_mean,
            "others' median": activity.other_median,
        }
        for activity in result.activities
    ]
    note = "Counts per account. An interaction is implicit feedback. Ratings, reviews and tags are explicit feedback."
    plot = Plot.from_table(table, "activity", "mean per account", ["leaders' mean", "others' mean"], "bars")
    return Section("Opinion leaders: activity", [note], {"leader_activity": table}, [plot])
