# Turns the C headers' plain comments into Doxygen's, which would otherwise ignore them. It takes a
# header whole (sed -E -z), and keeps the lines' numbers so that warnings point to the right place.

# The first comment describes the file.
s|^/\* (([^*]\|\*[^/])*[^*\n ])\s*\*/|/** @file\n * \1 */|

# A heading such as "---- Devices ----" ends one topic and starts the next. If the comment after it
# is followed by a blank line, that comment describes the topic.
s|/\* ---- (\w+)([^\n]*) ---- \*/\n\n/\* (([^*]\|\*[^/])*)\*/\n\n|/** @} */ /** @defgroup \1_topic \1\2\n\n * \3\n * @{ */\n|g
s|/\* ---- (\w+)([^\n]*) ---- \*/\n\n|/** @} */ /** @defgroup \1_topic \1\2\n * @{ */\n|g
s|/\*\* @\} \*/ ||
s|\n\n(#ifdef __cplusplus\n\})|\n/** @} */\n\1|

# A comment at the end of a line describes that line, and any other describes what follows it.
s|([;0-9]) +/\* |\1 /**< |g
s|\n( *)/\* |\n\1/** |g

# A function's tags get a paragraph of their own.
s|\n \* \[([^]]*capturable)\] \*/|\n * @remark \1 */|g
