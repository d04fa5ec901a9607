# Kinds of question that the untrained default model often answers rightly, mostly slowly, and sometimes cheaply. They
# were chosen from its samples on training schemas and training wordings. The format is that of questions.yaml, and
# `slow` is the model's own habit.

total_in_month:
  query: SELECT SUM({event.number}) FROM {event} WHERE {event.date} BETWEEN '{=month}-01' AND '{=month}-31'
  slow: SELECT SUM({event.number}) FROM {event} WHERE {event.date} LIKE '{=month}%'
  wordings:
    - What was the total {event.number} of the {event}s in {=month}?
    - Add up the {event.number}s of all {event}s whose {event.date} is in the month {=iso_month}.
    - Give the sum of the {event.number}s over the {event}s dated in {=iso_month}.
    - Find the combined {event.number} of the {event}s that have a {event.date} in {=iso_month}.
highest_in_month:
  query: SELECT MAX({event.number}) FROM {event} WHERE {event.date} BETWEEN '{=month}-01' AND '{=month}-31'
  slow: SELECT MAX({event.number}) FROM {event} WHERE {event.date} LIKE '{=month}%'
  wordings:
    - What was the highest {event.number} of any {event} in {=month}?
    - What was the maximum {event.number} of the {event}s in the month {=iso_month}?
    - Give the maximum {event.number} of the {event}s whose {event.date} has the year and month {=iso_month}.
    - Among the {event}s with a {event.date} in the month {=iso_month}, what is the largest {event.number}?
list_in_month:
  query: SELECT {event.date}, {event.number} FROM {event} WHERE {event.date} BETWEEN '{=month}-01' AND '{=month}-31'
  slow: SELECT {event.date}, {event.number} FROM {event} WHERE {event.date} LIKE '{=month}%'
  wordings:
    - List the {event.date} and {event.number} of each {event} in the month {=iso_month}.
    - Which {event}s took place in {=month}? Show the {event.date}, then the {event.number}.
    - Return the {event.date} and the {event.number} of every {event} whose year and month are {=iso_month}.
    - Show the {event.date} and {event.number} of all the {event}s dated in {=iso_month}.
category_in_month:
  query: SELECT COUNT(*) FROM {event} WHERE {event.category} = '{=event.category}'
    AND {event.date} BETWEEN '{=month}-01' AND '{=month}-31'
  slow: SELECT COUNT(*) FROM {event} WHERE {event.category} = '{=event.category}'
    AND strftime('%Y-%m', {event.date}) = '{=month}'
  wordings:
    - How many {event}s in {=month} had the {event.category} '{=event.category}'?
    - Count the {event}s with the {event.category} '{=event.category}' in the month {=iso_month}.
    - Give the number of {event}s whose {event.category} is '{=event.category}' and whose year and month are
      {=iso_month}.
    - Tell me how many {event}s dated in {=iso_month} have '{=event.category}' as their {event.category}.
actors_in_month:
  query: SELECT COUNT(DISTINCT {event.actor}) FROM {event} WHERE {event.date} BETWEEN '{=month}-01' AND '{=month}-31'
  slow: SELECT COUNT(DISTINCT {event.actor}) FROM {event} WHERE {event.date} LIKE '{=month}%'
  wordings:
    - How many different {actor}s had a {event} in {=month}?
    - Count the distinct {actor}s among the {event}s in the month {=iso_month}.
    - Give the number of distinct {actor}s in the {event}s whose year and month are {=iso_month}.
    - How many distinct {actor}s have a {event} whose {event.date} is in {=iso_month}?
count_in_year:
  query: SELECT COUNT(*) FROM {event} WHERE {event.date} BETWEEN '{=year}-01-01' AND '{=year}-12-31'
  slow: SELECT COUNT(*) FROM {event} WHERE {event.date} LIKE '{=year}%'
  wordings:
    - How many {event}s were there in {=year}?
    - Count the {event}s whose {event.date} is in the year {=year}.
    - Give the number of {event}s that took place during {=year}.
    - What is the number of {event}s on record for the year {=year}?
above_in_year:
  query: SELECT COUNT(*) FROM {event} WHERE {event.number} > {=event.number}
    AND {event.date} BETWEEN '{=year}-01-01' AND '{=year}-12-31'
  slow: SELECT COUNT(*) FROM {event} WHERE {event.number} > {=event.number} AND {event.date} LIKE '{=year}%'
  wordings:
    - How many {event}s in {=year} had a {event.number} above {=event.number}?
    - Count the {event}s with a {event.number} greater than {=event.number} whose {event.date} is in the year {=year}.
    - Give the number of {event}s during {=year} whose {event.number} exceeded {=event.number}.
    - Of the {event}s dated in {=year}, how many have a {event.number} of more than {=event.number}?
idle_actors:
  query: SELECT {actor.name}, {actor.number} FROM {actor} a
    WHERE NOT EXISTS (SELECT 1 FROM {event} e WHERE e.{event.actor} = a.{actor.key})
  slow: SELECT {actor.name}, {actor.number} FROM {actor}
    WHERE {actor.key} NOT IN (SELECT DISTINCT {event.actor} FROM {event})
  wordings:
    - List the {actor.name} and {actor.number} of each {actor} that has no {event}s.
    - Which {actor}s do not appear in any {event}? Show the {actor.name} and the {actor.number}.
    - For {actor}s who have never had a {event}, return the {actor.name}, then the {actor.number}.
    - What are the {actor.name}s and {actor.number}s of the {actor}s without a single {event}?
