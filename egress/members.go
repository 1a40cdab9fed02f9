package egress

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"
)

// A member is one of a JSON object's.
type member struct {
	name  string
	value json.RawMessage
}

type members []member

const maxMembers, maxMemberName = 256, 256

// membersOf refuses an object that two servers could read in two ways. The values are parts of text.
func membersOf(text []byte) (all members, ok bool) {
	if text = bytes.TrimSpace(text); !bytes.HasPrefix(text, []byte("{")) || !json.Valid(text) {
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
	for i, depth, inString := 0, 0, false; i < len(text); i++ {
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

// get leaves value as it is if there is no such member, or it is null.
func (all members) get(name string, value any) (ok bool) {
	i := slices.IndexFunc(all, func(m member) bool { return strings.EqualFold(m.name, name) })
	return i < 0 || all[i].name == name && json.Unmarshal(all[i].value, value) == nil
}

func (all members) with(name string, value []byte) []byte {
	text := []byte("{")
	for _, m := range all {
		if m.name != name {
			quoted, _ := json.Marshal(m.name) // a string always can be
			text = append(append(append(append(text, quoted...), ':'), m.value...), ',')
		}
	}
	return append(append(append(text, `"`+name+`":`...), value...), '}')
}
