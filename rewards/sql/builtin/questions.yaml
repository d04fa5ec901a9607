# Kinds of question, by level.
#   query        the reference
#   constrained  references with the same result that obey a constraint
#   slow         an obvious query with the same result that costs far more; it becomes the row's slow_query
#   wordings     the last is asked only on test schemas, and the others only on training schemas
#
# Placeholders use the roles of schemas.yaml. `x` is the actor or the item, drawn for each question.
#   {x}, {x.number}     a table or column in SQL, and its noun in English; {x}s is the plural
#   {x.*}, {event.x}    all the columns of x; the event's foreign key to x
#   {=x.number}         a value for that column
#   {=year}, {=month}   2023; 2023-03 in SQL and March 2023 in English
#   {=iso_month}        that month as 2023-03 in English too
#   {=start}, {=end}    two ISO dates a few weeks apart
#   {=top}, {=few}, {=many}   a limit; a count of actors or items; a count of events

easy:
  list_columns:
    query: SELECT {x.name}, {x.number} FROM {x}
    wordings:
      - List the {x.name} and {x.number} of every {x}.
      - What are the {x.name}s and {x.number}s of all the {x}s?
      - For each {x}, show the {x.name} followed by the {x.number}.
      - I need every {x}'s {x.name} and {x.number}.
  look_up:
    query: SELECT {x.number} FROM {x} WHERE {x.name} = '{=x.name}'
    wordings:
      - What is the {x.number} of the {x} '{=x.name}'?
      - Look up the {x} whose {x.name} is '{=x.name}' and return only the {x.number}.
      - Tell me the {x.number} recorded for the {x} called {=x.name}.
      - There is a {x} called '{=x.name}'. What {x.number} is on record?
  whole_row:
    query: SELECT * FROM {x} WHERE {x.name} = '{=x.name}'
    constrained:
      no_select_star: SELECT {x.*} FROM {x} WHERE {x.name} = '{=x.name}'
    wordings:
      - Show all columns, in table order, for the {x} '{=x.name}'.
      - What is the full row of the {x} called '{=x.name}'? Keep the columns in table order.
      - Find the {x} with the {x.name} '{=x.name}' and return every column in table order.
      - Fetch the complete record of the {x} '{=x.name}', with its columns in table order.
  filter_category:
    query: &filter_category SELECT {x.name} FROM {x} WHERE {x.category} = '{=x.category}'
    constrained:
      no_select_star: *filter_category
    wordings:
      - List the {x.name}s of the {x}s whose {x.category} is '{=x.category}'.
      - Which {x}s have the {x.category} '{=x.category}'? Give their {x.name}s.
      - What is the {x.name} of each {x} with '{=x.category}' as the {x.category}?
      - Find all {x}s with the {x.category} '{=x.category}' and show just their {x.name}s.
  filter_number:
    query: SELECT {x.name} FROM {x} WHERE {x.number} > {=x.number}
    wordings:
      - Show the {x.name}s of {x}s with a {x.number} above {=x.number}.
      - Which {x}s have a {x.number} greater than {=x.number}? Return only their {x.name}s.
      - Give the {x.name} of every {x} whose {x.number} exceeds {=x.number}.
      - What are the {x.name}s of the {x}s whose {x.number} is more than {=x.number}?
  filter_both:
    query: SELECT {x.name}, {x.number} FROM {x} WHERE {x.category} = '{=x.category}' AND {x.number} <= {=x.number}
    wordings:
      - List the {x.name} and {x.number} of {x}s with the {x.category} '{=x.category}' and a {x.number} of at most
        {=x.number}.
      - Among {x}s whose {x.category} is '{=x.category}', which have a {x.number} of {=x.number} or less? Show the
        {x.name} and {x.number}.
      - Find {x}s whose {x.number} does not exceed {=x.number} and whose {x.category} is '{=x.category}'. Return the
        {x.name}, then the {x.number}.
      - Give the {x.name} and {x.number} of each {x} that has the {x.category} '{=x.category}' and a {x.number} no
        higher than {=x.number}.
  count_category:
    query: SELECT COUNT(*) FROM {event} WHERE {event.category} = '{=event.category}'
    wordings:
      - How many {event}s have the {event.category} '{=event.category}'?
      - Count the {event}s whose {event.category} is '{=event.category}'.
      - What is the number of {event}s with '{=event.category}' as their {event.category}?
      - Tell me how many {event}s there are where the {event.category} is '{=event.category}'.
  count_number:
    query: SELECT COUNT(*) FROM {x} WHERE {x.number} >= {=x.number}
    wordings:
      - How many {x}s have a {x.number} of at least {=x.number}?
      - Count the {x}s whose {x.number} is {=x.number} or more.
      - Give the number of {x}s with a {x.number} no lower than {=x.number}.
      - For how many {x}s is the {x.number} greater than or equal to {=x.number}?
  average:
    query: SELECT AVG({x.number}) FROM {x} WHERE {x.category} = '{=x.category}'
    wordings:
      - What is the average {x.number} of {x}s whose {x.category} is '{=x.category}'?
      - Compute the mean {x.number} over the {x}s with the {x.category} '{=x.category}'.
      - Take the {x}s with the {x.category} '{=x.category}' and average their {x.number}s.
      - For {x}s that have the {x.category} '{=x.category}', find the average {x.number}.
  total:
    query: SELECT SUM({event.number}) FROM {event} WHERE {event.category} = '{=event.category}'
    wordings:
      - What is the total {event.number} of {event}s whose {event.category} is '{=event.category}'?
      - Add up the {event.number}s of all {event}s with the {event.category} '{=event.category}'.
      - For {event}s with '{=event.category}' as the {event.category}, give the sum of the {event.number}s.
      - Find the combined {event.number} of the {event}s that have the {event.category} '{=event.category}'.
  extremes:
    query: SELECT MIN({x.number}), MAX({x.number}) FROM {x}
    wordings:
      - What are the lowest and the highest {x.number} of any {x}?
      - Show the minimum and maximum {x.number} across all {x}s.
      - In one row, give the smallest {x} {x.number} and then the largest.
      - Among all {x}s, what is the minimum {x.number}, and what is the maximum?
  distinct:
    query: SELECT DISTINCT {x.category} FROM {x}
    wordings:
      - List the distinct {x.category}s of the {x}s.
      - Which different {x.category}s appear among the {x}s?
      - Show every {x} {x.category}, without duplicates.
      - What {x.category}s do the {x}s have? Give each one once.

medium:
  sorted:
    query: SELECT {x.name} FROM {x} WHERE {x.category} = '{=x.category}' ORDER BY {x.number}
    wordings:
      - List the {x.name}s of {x}s with the {x.category} '{=x.category}' in ascending order of {x.number}.
      - Sort the {x}s whose {x.category} is '{=x.category}' by {x.number}, lowest first, and show only their {x.name}s.
      - What are the {x.name}s of the {x}s with the {x.category} '{=x.category}', from lowest to highest {x.number}?
      - Give the {x.name} of each {x} whose {x.category} is '{=x.category}', ordered by increasing {x.number}.
  top_rows:
    query: SELECT {x.name}, {x.number} FROM {x} ORDER BY {x.number} DESC LIMIT {=top}
    wordings:
      - Show the {x.name} and {x.number} of the {=top} {x}s with the highest {x.number}, highest first.
      - Rank the {x}s by {x.number} in descending order and give the {x.name} and {x.number} of the first {=top}.
      - Which {=top} {x}s have the largest {x.number}s? List the {x.name} and {x.number}, from the largest down.
      - What are the {x.name}s and {x.number}s of the top {=top} {x}s by {x.number}, starting with the highest?
  lowest_row:
    query: &lowest_row SELECT {x.name} FROM {x} ORDER BY {x.number} LIMIT 1
    constrained:
      no_subquery: *lowest_row
    wordings:
      - What is the {x.name} of the {x} with the lowest {x.number}?
      - Which {x} has the smallest {x.number}? Give only the {x.name}.
      - Return the {x.name} of the {x} whose {x.number} is the minimum.
      - Find the {x} with a lower {x.number} than any other, and show just the {x.name}.
  count_distinct:
    query: SELECT COUNT(DISTINCT {event.x}) FROM {event} WHERE {event.category} = '{=event.category}'
    wordings:
      - How many different {x}s have a {event} whose {event.category} is '{=event.category}'?
      - Count the distinct {x}s that have {event}s with the {event.category} '{=event.category}'.
      - What is the number of {x}s with at least one {event} of {event.category} '{=event.category}'?
      - Looking only at {event}s with the {event.category} '{=event.category}', how many distinct {x}s are involved?
  group_count:
    query: SELECT {x.category}, COUNT(*) FROM {x} GROUP BY {x.category}
    wordings:
      - Show each {x.category} and the number of {x}s that have it.
      - How many {x}s are there per {x.category}? Give the {x.category}, then the count.
      - Break the {x}s down by {x.category}, listing the {x.category} and the number of {x}s.
      - For every {x.category}, return the {x.category} and how many {x}s it has.
  group_average:
    query: SELECT {event.category}, AVG({event.number}) FROM {event} GROUP BY {event.category}
    wordings:
      - List each {event.category} with the average {event.number} of its {event}s.
      - What is the mean {event.number} of {event}s per {event.category}? Show the {event.category}, then the mean.
      - Group the {event}s by {event.category} and return the {event.category} and the average {event.number}.
      - For each {event.category}, give the {event.category} and the {event}s' average {event.number}.
  most_common:
    query: &most_common SELECT {x.category} FROM {x} GROUP BY {x.category} ORDER BY COUNT(*) DESC LIMIT 1
    constrained:
      no_subquery: *most_common
    wordings:
      - What is the most common {x.category} among the {x}s?
      - Which {x.category} has the most {x}s? Return only the {x.category}.
      - Name the {x.category} shared by the largest number of {x}s.
      - Find the {x.category} that occurs most often among {x}s, and show nothing else.
  group_having:
    query: SELECT {x.category} FROM {x} GROUP BY {x.category} HAVING COUNT(*) > {=few}
    wordings:
      - Which {x.category}s have more than {=few} {x}s?
      - List the {x.category}s shared by over {=few} {x}s.
      - Show only the {x.category}s for which the number of {x}s exceeds {=few}.
      - Find every {x.category} that more than {=few} {x}s have in common.
  between_dates:
    query: SELECT {event.date}, {event.number} FROM {event} WHERE {event.date} BETWEEN '{=start}' AND '{=end}'
    wordings:
      - List the {event.date} and {event.number} of each {event} from {=start} to {=end}, inclusive.
      - Which {event}s are dated between {=start} and {=end}, both days included? Show the date and the {event.number}.
      - For {event}s on or after {=start} and on or before {=end}, return the {event.date} and the {event.number}.
      - Give the date and {event.number} of all {event}s in the period {=start} through {=end}, including both ends.
  count_in_month:
    query: SELECT COUNT(*) FROM {event} WHERE {event.date} BETWEEN '{=month}-01' AND '{=month}-31'
    slow: SELECT COUNT(*) FROM {event} WHERE strftime('%Y-%m', {event.date}) = '{=month}'
    wordings:
      - How many {event}s were there in {=month}?
      - Count the {event}s whose {event.date} falls in {=month}.
      - What is the number of {event}s dated {=month}?
      - For the month of {=month}, report the number of {event}s.
  total_in_year:
    query: SELECT SUM({event.number}) FROM {event} WHERE {event.date} BETWEEN '{=year}-01-01' AND '{=year}-12-31'
    slow: SELECT SUM({event.number}) FROM {event} WHERE strftime('%Y', {event.date}) = '{=year}'
    wordings:
      - What was the total {event.number} of all {event}s in {=year}?
      - Sum the {event.number}s of the {event}s whose {event.date} is in {=year}.
      - For the year {=year}, give the combined {event.number} of the {event}s.
      - What do the {event.number}s of the {event}s dated in {=year} add up to?
  join_count:
    query: SELECT COUNT(*) FROM {event} e JOIN {x} x ON e.{event.x} = x.{x.key} WHERE x.{x.name} = '{=x.name}'
    constrained:
      no_join: SELECT COUNT(*) FROM {event} WHERE {event.x} IN (SELECT {x.key} FROM {x} WHERE {x.name} = '{=x.name}')
    wordings:
      - How many {event}s does the {x} '{=x.name}' have?
      - Count the {event}s of the {x} whose {x.name} is '{=x.name}'.
      - What is the number of {event}s recorded for the {x} called {=x.name}?
      - Tell me how many {event}s involve the {x} '{=x.name}'.
  join_average:
    query: SELECT AVG(e.{event.number}) FROM {event} e JOIN {x} x ON e.{event.x} = x.{x.key}
      WHERE x.{x.category} = '{=x.category}'
    constrained:
      no_join: SELECT AVG({event.number}) FROM {event}
        WHERE {event.x} IN (SELECT {x.key} FROM {x} WHERE {x.category} = '{=x.category}')
    wordings:
      - What is the average {event.number} of the {event}s of {x}s whose {x.category} is '{=x.category}'?
      - Over all {event}s involving a {x} with the {x.category} '{=x.category}', compute the mean {event.number}.
      - Take the {x}s with the {x.category} '{=x.category}'. What is the average {event.number} of their {event}s?
      - Find the average {event.number} across {event}s where the {x}'s {x.category} is '{=x.category}'.
  join_list:
    query: SELECT e.{event.date}, e.{event.category} FROM {event} e JOIN {x} x ON e.{event.x} = x.{x.key}
      WHERE x.{x.name} = '{=x.name}'
    constrained:
      no_join: SELECT {event.date}, {event.category} FROM {event}
        WHERE {event.x} IN (SELECT {x.key} FROM {x} WHERE {x.name} = '{=x.name}')
    wordings:
      - List the {event.date} and {event.category} of every {event} of the {x} '{=x.name}'.
      - What {event}s does the {x} called {=x.name} have? Show the date and the {event.category} of each.
      - For each {event} involving the {x} '{=x.name}', return the {event.date}, then the {event.category}.
      - Show the dates and {event.category}s of all the {event}s recorded for the {x} '{=x.name}'.

hard:
  above_average:
    query: SELECT {x.name} FROM {x} WHERE {x.number} > (SELECT AVG({x.number}) FROM {x})
    wordings:
      - List the {x.name}s of the {x}s whose {x.number} is above average.
      - Which {x}s have a higher {x.number} than the average {x}? Give their {x.name}s.
      - Find the mean {x.number} of all {x}s, and return only the {x.name}s of those that exceed it.
      - What are the {x.name}s of {x}s with a {x.number} greater than the average over all {x}s?
  without_events:
    query: &without_events SELECT {x.name} FROM {x} WHERE {x.key} NOT IN (SELECT {event.x} FROM {event})
    constrained:
      no_join: *without_events
      no_subquery: SELECT x.{x.name} FROM {x} x LEFT JOIN {event} e ON e.{event.x} = x.{x.key}
        WHERE e.{event.key} IS NULL
    wordings:
      - List the {x.name}s of the {x}s that have no {event}s.
      - Which {x}s have never had a {event}? Give their {x.name}s.
      - Show the {x.name} of every {x} without a single {event}.
      - What are the {x.name}s of the {x}s for which no {event} is recorded?
  with_events:
    query: SELECT {actor.name} FROM {actor} a
      WHERE EXISTS (SELECT 1 FROM {event} e WHERE e.{event.actor} = a.{actor.key})
    slow: SELECT {actor.name} FROM {actor} a
      WHERE (SELECT COUNT(*) FROM {event} e WHERE e.{event.actor} = a.{actor.key}) > 0
    wordings:
      - List the {actor.name}s of the {actor}s with at least one {event}, each once.
      - Which {actor}s have {verb} any {item}? Give each {actor.name} once.
      - Show the distinct {actor.name}s of {actor}s whose number of {event}s is above zero.
      - Without repeats, what are the {actor.name}s of the {actor}s that have one or more {event}s?
  count_per_item:
    query: SELECT i.{item.name}, COUNT(e.{event.key}) FROM {item} i LEFT JOIN {event} e ON e.{event.item} = i.{item.key}
      GROUP BY i.{item.key}
    slow: SELECT {item.name}, (SELECT COUNT(*) FROM {event} e WHERE e.{event.item} = i.{item.key}) FROM {item} i
    wordings:
      - Show each {item}'s {item.name} and number of {event}s, including {item}s with none.
      - How many {event}s does each {item} have? Give the {item.name} and the count, which may be 0.
      - For all {item}s, even those without {event}s, list the {item.name} and the {event} count.
      - Return the {item.name} of every {item} with its number of {event}s, showing 0 where there are none.
  busiest:
    query: &busiest SELECT x.{x.name}, COUNT(*) FROM {event} e JOIN {x} x ON e.{event.x} = x.{x.key}
      GROUP BY x.{x.key} ORDER BY COUNT(*) DESC LIMIT {=top}
    constrained:
      no_subquery: *busiest
    wordings:
      - Which {=top} {x}s have the most {event}s? Show the {x.name} and the count, highest count first.
      - List the {x.name} and number of {event}s of the top {=top} {x}s by that number, in descending order.
      - Rank the {x}s from most {event}s to fewest, and return the {x.name} and {event} count of the first {=top}.
      - Give the {x.name}s and {event} counts of the {=top} {x}s with the most {event}s, largest count first.
  join_having:
    query: SELECT x.{x.name} FROM {event} e JOIN {x} x ON e.{event.x} = x.{x.key}
      GROUP BY x.{x.key} HAVING COUNT(*) >= {=many}
    constrained:
      no_join: SELECT {x.name} FROM {x}
        WHERE {x.key} IN (SELECT {event.x} FROM {event} GROUP BY {event.x} HAVING COUNT(*) >= {=many})
    wordings:
      - List the {x.name}s of the {x}s with at least {=many} {event}s.
      - Which {x}s have {=many} or more {event}s? Return only their {x.name}s.
      - Show the {x.name} of each {x} that has no fewer than {=many} {event}s.
      - What are the {x.name}s of the {x}s whose number of {event}s is {=many} or higher?
  join_group_total:
    query: SELECT x.{x.category}, SUM(e.{event.number}) FROM {event} e JOIN {x} x ON e.{event.x} = x.{x.key}
      GROUP BY x.{x.category}
    wordings:
      - For each {x} {x.category}, show the {x.category} and the total {event.number} of its {event}s.
      - What is the total {event.number} of {event}s by the {x}'s {x.category}? Give the {x.category}, then the total.
      - Group the {event}s by the {x.category} of their {x}, and list the {x.category} and the summed {event.number}.
      - Return every {x.category} together with the sum of the {event.number}s of its {x}s' {event}s.
  items_of_actor:
    query: SELECT DISTINCT i.{item.name} FROM {event} e JOIN {actor} a ON e.{event.actor} = a.{actor.key}
      JOIN {item} i ON e.{event.item} = i.{item.key} WHERE a.{actor.name} = '{=actor.name}'
    constrained:
      no_join: SELECT {item.name} FROM {item} WHERE {item.key} IN (SELECT {event.item} FROM {event}
        WHERE {event.actor} IN (SELECT {actor.key} FROM {actor} WHERE {actor.name} = '{=actor.name}'))
    wordings:
      - List the distinct {item.name}s of the {item}s that the {actor} {=actor.name} has {verb}.
      - Which {item}s has the {actor} '{=actor.name}' {verb}? Give each {item.name} once.
      - Show, without duplicates, the {item.name}s of the {item}s in the {event}s of the {actor} '{=actor.name}'.
      - The {actor} {=actor.name} has {verb} several different {item}s. What are their {item.name}s, without repeats?
  three_table_group:
    query: SELECT a.{actor.category}, COUNT(*) FROM {event} e JOIN {actor} a ON e.{event.actor} = a.{actor.key}
      JOIN {item} i ON e.{event.item} = i.{item.key} WHERE i.{item.name} = '{=item.name}' GROUP BY a.{actor.category}
    wordings:
      - Group the {event}s of the {item} '{=item.name}' by the {actor}'s {actor.category}. Show the {actor.category}
        and the number of {event}s.
      - Among the {event}s of the {item} '{=item.name}', which {actor} {actor.category}s occur, and in how many
        {event}s each?
      - For the {item} '{=item.name}', list each {actor} {actor.category} found in the {event}s, then its {event} count.
      - Break down the {event}s involving the {item} '{=item.name}' by {actor} {actor.category}, giving the
        {actor.category} and the count.
