# For the interleaved flow: every text filter and dedup off. Broken images still go, and personal data is still masked.
language:
  min_score: null
repetition:
  max_duplicate_paragraphs: null
  max_duplicate_paragraph_chars: null
  max_duplicate_lines: null
  max_duplicate_line_chars: null
  max_top_2gram: null
  max_top_3gram: null
  max_top_4gram: null
  max_duplicate_5grams: null
  max_duplicate_6grams: null
  max_duplicate_7grams: null
  max_duplicate_8grams: null
  max_duplicate_9grams: null
  max_duplicate_10grams: null
quality:
  min_words: null
  max_words: null
  min_mean_word_length: null
  max_mean_word_length: null
  max_hash_marks: null
  max_ellipses: null
  min_alphabetic_share: null
  min_stop_words: null
sentences:
  min_sentences: null
  max_lorem_ipsum: null
lines:
  max_bullet_lines: null
  max_ellipsis_lines: null
  min_stopped_lines: null
  max_short_lines: null
  max_repeated_chars: null
  max_line_breaks: null
dedup:
  threshold: null
