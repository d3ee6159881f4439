# Travel Stack Exchange, with only what was known at each row's time. forecasts.py adds `predict`.
nodes:
  user: {file: Users.csv.gz, id: Id, time: CreationDate, features: {CreationDate: date}}
  post:
    file: Posts.csv.gz
    id: Id
    time: CreationDate
    features: {PostTypeId: category, Title: text}
  comment: {file: Comments.csv.gz, id: Id, time: CreationDate}
  vote: {file: Votes.csv.gz, id: Id, time: CreationDate, features: {VoteTypeId: category}}
  badge:
    file: Badges.csv.gz
    id: Id
    time: Date
    features: {Class: numeric, Name: category, TagBased: numeric}
edges:
  badge_user:
    file: Badges.csv.gz
    src: {type: badge, column: Id}
    dst: {type: user, column: UserId}
  comment_post:
    file: Comments.csv.gz
    src: {type: comment, column: Id}
    dst: {type: post, column: PostId}
  comment_user:
    file: Comments.csv.gz
    src: {type: comment, column: Id}
    dst: {type: user, column: UserId}
  post_user:
    file: Posts.csv.gz
    src: {type: post, column: Id}
    dst: {type: user, column: OwnerUserId}
  post_parent:
    file: Posts.csv.gz
    src: {type: post, column: Id}
    dst: {type: post, column: ParentId}
  vote_post:
    file: Votes.csv.gz
    src: {type: vote, column: Id}
    dst: {type: post, column: PostId}
    dangling: drop
  vote_user:
    file: Votes.csv.gz
    src: {type: vote, column: Id}
    dst: {type: user, column: UserId}
  post_links:
    file: PostLinks.csv.gz
    src: {type: post, column: PostId}
    dst: {type: post, column: RelatedPostId}
    dangling: drop
    time: CreationDate
    features: {LinkTypeId: category}
