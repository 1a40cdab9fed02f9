package egress

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"
)

// A member is a name and its value in a JSON object.
type member struct {
	name  string
	value json.RawMessage
}

// members is a JSON object, in its original order.
type members []member

const maxMembers, maxMemberName = 256, 256

// membersOf splits a JSON object, without copying the values. It refuses an object that two servers could read
// differently, because two names are equal but for case.
func membersOf(text []byte) (all members, ok bool) {
	text = bytes.TrimSpace(text)
	if !bytes.HasPrefix(text, []byte("{")) || !json.Valid(text) {
		return nil, false
	}
	for rest := bytes.TrimSpace(text[1:]); len(rest) > 0 && rest[0] == '"'; {
		var m member
		var name []byte
		name, rest = cutValue(rest)
		m.value, rest = cutValue(rest)
		if len(name) > maxMemberName || len(all) == maxMembers || json.Unmarshal(name, &m.name) != nil ||
			slices.ContainsFunc(all, func(other member) bool { return strings.EqualFold(other.name, m.name) }) {
			return nil, false
		}
		all = append(all, m)
	}
	return all, true
}

// cutValue splits valid JSON at the colon, comma or brace that ends its first value.
func cutValue(text []byte) (value, rest []byte) {
	depth := 0
	inString := false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '\\':
			i++
		case c == '"':
			inString = !inString
		case inString:
		case depth == 0 && (c == ':' || c == ',' || c == '}'):
			return bytes.TrimSpace(text[:i]), bytes.TrimSpace(text[i+1:])
		case c == '{', c == '[':
			depth++
		case c == '}', c == ']':
			depth--
		}
	}
	return text, nil
}

// get decodes the named member into value, which stays unchanged if the member is absent or null. It returns
// false if the member has another type, or its name is in another case.
func (all members) get(name string, value any) (ok bool) {
	i := slices.IndexFunc(all, func(m member) bool { return strings.EqualFold(m.name, name) })
	return i < 0 || all[i].name == name && json.Unmarshal(all[i].value, value) == nil
}

// getNested is like get for a path of names that are joined by dots.
func (all members) getNested(path string, value any) (ok bool) {
	name, rest, isNested := strings.Cut(path, ".")
	if !isNested {
		return all.get(name, value)
	}
	var text json.RawMessage
	if !all.get(name, &text) {
		return false
	}
	if text == nil || string(text) == "null" {
		return true
	}
	inner, ok := membersOf(text)
	return ok && inner.getNested(rest, value)
}

// with encodes the object with the named member set to value.
func (all members) with(name string, value []byte) []byte {
	text := []byte("{")
	for _, m := range all {
		if m.name != name {
			quoted, _ := json.Marshal(m.name) // a string always marshals
			text = append(text, quoted...)
			text = append(text, ':')
			text = append(text, m.value...)
			text = append(text, ',')
		}
	}
	text = append(text, `"`+name+`":`...)
	text = append(text, value...)
	return append(text, '}')
}
