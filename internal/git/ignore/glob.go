package ignore

import "strings"

// matchNames matches the names of a path against the parts of a pattern. Like matchName, it backtracks only to the
// latest wildcard, so no pattern takes exponential time.
func matchNames(parts, names []string) bool {
	part, name, retryPart, retryName := 0, 0, -1, 0
	for name < len(names) {
		switch {
		case part < len(parts) && parts[part] == anyDepth:
			part++
			retryPart, retryName = part, name
		case part < len(parts) && matchName(parts[part], names[name]):
			part, name = part+1, name+1
		case retryPart < 0:
			return false
		default:
			retryName++
			part, name = retryPart, retryName
		}
	}
	return part == len(parts)
}

// matchName matches one file name against a glob.
func matchName(glob, name string) bool {
	var retryGlob, retryName string
	for name != "" {
		if glob != "" && glob[0] == '*' {
			glob = glob[1:]
			retryGlob, retryName = glob, name
		} else if rest, ok := matchByte(glob, name[0]); ok {
			glob, name = rest, name[1:]
		} else if retryName != "" {
			retryName = retryName[1:]
			glob, name = retryGlob, retryName
		} else {
			return false
		}
	}
	return strings.TrimLeft(glob, "*") == ""
}

// matchByte matches c against the first element of glob, and returns the rest of glob.
func matchByte(glob string, c byte) (rest string, ok bool) {
	switch {
	case glob == "":
		return "", false
	case glob[0] == '?':
		return glob[1:], true
	case glob[0] == '[':
		rest, found, valid := matchSet(glob[1:], c)
		return rest, found && valid
	}
	want, rest, ok := literal(glob)
	return rest, ok && want == c
}

// splitGlob cuts at each slash that is not in a [set].
func splitGlob(glob string) (parts []string) {
	for rest := glob; rest != ""; {
		if rest[0] == '[' {
			if after, _, ok := matchSet(rest[1:], 0); ok {
				rest = after
				continue
			}
		}
		c, after, _ := literal(rest)
		if c == '/' {
			parts = append(parts, glob[:len(glob)-len(rest)])
			glob = after
		}
		rest = after
	}
	return append(parts, glob)
}

// mayEndAlike reports whether the last byte of name could match glob. It cheaply rules out most names.
func mayEndAlike(glob, name string) bool {
	if glob == "" || name == "" {
		return true
	}
	last := glob[len(glob)-1]
	return last == name[len(name)-1] || last == '*' || last == '?' || last == ']'
}

// wellFormed reports whether every [set] in glob is valid and every backslash escapes something.
func wellFormed(glob string) bool {
	ok := true
	for ok && glob != "" {
		if glob[0] == '[' {
			glob, _, ok = matchSet(glob[1:], 0)
		} else {
			_, glob, ok = literal(glob)
		}
	}
	return ok
}

// literal returns the first byte of glob, which a backslash may escape.
func literal(glob string) (c byte, rest string, ok bool) {
	glob = strings.TrimPrefix(glob, `\`)
	if glob == "" {
		return 0, "", false
	}
	return glob[0], glob[1:], true
}

// classes gives the ranges of each character class, as pairs of a first and a last byte.
var classes = map[string]string{
	"alnum": "09AZaz", "alpha": "AZaz", "blank": "  \t\t", "cntrl": "\x00\x1f\x7f\x7f", "digit": "09", "graph": "!~",
	"lower": "az", "print": " ~", "punct": "!/:@[`{~", "space": "  \t\n\r\r", "upper": "AZ", "xdigit": "09AFaf",
}

// matchSet matches c against a set, given as the text after its "[". It returns the text after the "]". ok is
// false if the set is malformed.
func matchSet(set string, c byte) (rest string, found, ok bool) {
	negated := set != "" && (set[0] == '!' || set[0] == '^')
	if negated {
		set = set[1:]
	}
	for first := true; first || !strings.HasPrefix(set, "]"); first = false {
		inside, after, closed := strings.Cut(set, "]")
		if closed && len(inside) > 2 && inside[:2] == "[:" && inside[len(inside)-1] == ':' {
			ranges, known := classes[inside[2:len(inside)-1]]
			if !known {
				return "", false, false
			}
			set = after
			for ; ranges != ""; ranges = ranges[2:] {
				found = found || ranges[0] <= c && c <= ranges[1]
			}
			continue
		}
		var low byte
		low, set, ok = literal(set)
		high := low
		if len(set) > 1 && set[0] == '-' && set[1] != ']' {
			high, set, ok = literal(set[1:])
		}
		if !ok {
			return "", false, false
		}
		found = found || c == low || low <= c && c <= high
	}
	return set[1:], found != negated, true
}
