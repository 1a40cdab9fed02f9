package ignore

import "strings"

// Both matchers go back only to the latest wildcard, so no pattern takes exponential time.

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
			parts, glob = append(parts, glob[:len(glob)-len(rest)]), after
		}
		rest = after
	}
	return append(parts, glob)
}

// mayEndAlike rules out most names at a glance.
func mayEndAlike(glob, name string) bool {
	if glob == "" || name == "" {
		return true
	}
	last := glob[len(glob)-1]
	return last == name[len(name)-1] || last == '*' || last == '?' || last == ']'
}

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

func literal(glob string) (c byte, rest string, ok bool) {
	if glob = strings.TrimPrefix(glob, `\`); glob == "" {
		return 0, "", false
	}
	return glob[0], glob[1:], true
}

// classes holds the first and last byte of each range.
var classes = map[string]string{
	"alnum": "09AZaz", "alpha": "AZaz", "blank": "  \t\t", "cntrl": "\x00\x1f\x7f\x7f", "digit": "09", "graph": "!~",
	"lower": "az", "print": " ~", "punct": "!/:@[`{~", "space": "  \t\n\r\r", "upper": "AZ", "xdigit": "09AFaf",
}

// matchSet takes what follows a "[".
func matchSet(set string, c byte) (rest string, found, ok bool) {
	negated := set != "" && (set[0] == '!' || set[0] == '^')
	if negated {
		set = set[1:]
	}
	for first := true; first || !strings.HasPrefix(set, "]"); first = false {
		if inside, after, closed := strings.Cut(set, "]"); closed && len(inside) > 2 && inside[:2] == "[:" && inside[len(inside)-1] == ':' {
			ranges, known := classes[inside[2:len(inside)-1]]
			if !known {
				return "", false, false
			}
			for set = after; ranges != ""; ranges = ranges[2:] {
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
