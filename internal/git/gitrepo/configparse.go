package gitrepo

import (
	"regexp"
	"strings"
)

// A setting is one assignment in a configuration file. The key has the form section.subsection.name.
type setting struct{ key, value string }

var (
	sectionHead = regexp.MustCompile(`^\[([\w.-]+)(?:\s+"((?:[^"\\]|\\.)*)")?\]`)
	settingName = regexp.MustCompile(`^([A-Za-z][\w-]*)[ \t]*(=?)`)
	escaped     = regexp.MustCompile(`\\(.)`)
)

// parseConfig returns the settings in text, in order. It skips lines that it does not understand.
func parseConfig(text string) (settings []setting) {
	var section string
	text = strings.ReplaceAll(strings.TrimPrefix(text, "\ufeff"), "\r\n", "\n")
	for text != "" {
		text = strings.TrimLeft(text, " \t\n")
		if head := sectionHead.FindStringSubmatch(text); head != nil {
			section = strings.ToLower(head[1])
			text = text[len(head[0]):]
			if head[2] != "" {
				section += "." + escaped.ReplaceAllString(head[2], "$1")
			}
		} else if name := settingName.FindStringSubmatch(text); name != nil {
			s := setting{section + "." + strings.ToLower(name[1]), "true"}
			text = text[len(name[0]):]
			if name[2] != "" {
				s.value, text = parseValue(text)
			}
			settings = append(settings, s)
		} else {
			_, text, _ = strings.Cut(text, "\n")
		}
	}
	return settings
}

var escapes = map[byte]string{'n': "\n", 't': "\t", 'b': "\b", '"': `"`, '\\': `\`}

// parseValue returns the value that starts text, and the rest from the comment or line end that follows the value.
func parseValue(text string) (_, rest string) {
	var value []byte
	quoted := false
	kept := 0 // the length of value without its unquoted trailing blanks
	for text = strings.TrimLeft(text, " \t"); text != "" && text[0] != '\n'; text = text[1:] {
		switch c := text[0]; {
		case !quoted && (c == '#' || c == ';'):
			return string(value[:kept]), text
		case !quoted && (c == ' ' || c == '\t'):
			value = append(value, c)
			continue
		case c == '"':
			quoted = !quoted
		case c == '\\' && len(text) > 1:
			text = text[1:]
			value = append(value, escapes[text[0]]...)
		default:
			value = append(value, c)
		}
		kept = len(value)
	}
	return string(value[:kept]), text
}
