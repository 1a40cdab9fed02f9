package audit

import (
	"encoding/base64"
	"fmt"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"unicode/utf8"
)

// The bytes that a record keeps of one text, and of all its lists together.
const (
	maxText        = 4 << 10
	maxLists       = 64 << 10
	maxPolicyLists = 1 << 20
)

const (
	mask = "[secret]"
	// maxHidden bounds the values that a log remembers. The one that was hidden longest ago is forgotten first.
	maxHidden = 1024
)

// hidden holds the forms of each value that no record may have. It never changes.
type hidden [][]string

func (h hidden) with(value string) hidden {
	switch i := slices.IndexFunc(h, func(forms []string) bool { return forms[0] == value }); {
	case value == "":
		return h
	case i >= 0:
		return slices.Concat(h[:i], h[i+1:], h[i:i+1])
	}
	forms := []string{value}
	add := func(form string) {
		if len(form) >= 8 && !slices.Contains(forms, form) {
			forms = append(forms, form)
		}
	}
	add(strings.ToLower(value)) // as in a host's name
	add(url.QueryEscape(value))
	add(url.PathEscape(value))
	for skip := range min(3, len(value)) { // base64 depends on where a group of three starts
		groups := []byte(value[skip:][:(len(value)-skip)/3*3])
		add(base64.StdEncoding.EncodeToString(groups))
		add(base64.URLEncoding.EncodeToString(groups))
	}
	return slices.Concat(h[max(0, len(h)-maxHidden+1):], hidden{forms})
}

// cover finds every form before it masks any, since one may lie in another.
func (h hidden) cover(text string) string {
	var covered []bool
	for _, forms := range h {
		for _, form := range forms {
			for from := 0; ; {
				at := strings.Index(text[from:], form)
				if at < 0 {
					break
				}
				if covered == nil {
					covered = make([]bool, len(text))
				}
				for i := range len(form) {
					covered[from+at+i] = true
				}
				from += at + len(form)
			}
		}
	}
	if covered == nil {
		return text
	}
	var out strings.Builder
	for i, isCovered := range covered {
		if !isCovered {
			out.WriteByte(text[i])
		} else if i == 0 || !covered[i-1] {
			out.WriteString(mask)
		}
	}
	return out.String()
}

// escapeBytes loses nothing of a text that is not UTF-8, as JSON would.
func escapeBytes(text string) string {
	if !strings.ContainsRune(text, utf8.RuneError) { // which also finds what is not UTF-8
		return text
	}
	var out strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		if r == utf8.RuneError {
			size = 1
			fmt.Fprintf(&out, "%c%02x", r, text[0])
		} else {
			out.WriteRune(r)
		}
		text = text[size:]
	}
	return out.String()
}

// A cleaner makes a record fit for the log. It visits every field, so none can be forgotten.
type cleaner struct {
	hidden
	// room is what the lists may still take.
	room, clipped int
}

func (h hidden) clean(r Record) Record {
	c := cleaner{hidden: h, room: maxLists}
	if r.Kind == Policy {
		c.room = maxPolicyLists
	}
	kind, verdict, parent := r.Kind, r.Verdict, r.Run.Parent
	c.visit(reflect.ValueOf(&r).Elem())
	r.Kind, r.Verdict, r.Run.Parent, r.Clipped = kind, verdict, parent, c.clipped // a secret could be "command"
	return r
}

func (c *cleaner) visit(v reflect.Value) {
	switch {
	case !v.CanSet() || v.IsZero():
	case v.Kind() == reflect.String:
		v.SetString(c.text(v.String(), maxText))
	case v.Kind() == reflect.Struct:
		for _, field := range v.Fields() {
			c.visit(field)
		}
	default:
		if list, ok := reflect.TypeAssert[[]string](v); ok {
			v.Set(reflect.ValueOf(c.list(list)))
		}
	}
}

func (c *cleaner) text(text string, most int) string {
	if text = c.cover(text); len(text) > most {
		text, c.clipped = text[:most], c.clipped+len(text)-most
	}
	return escapeBytes(text)
}

func (c *cleaner) list(texts []string) (kept []string) {
	for _, text := range texts {
		if c.room <= 0 {
			c.clipped += len(text) + 1
			continue
		}
		text = c.text(text, c.room)
		kept, c.room = append(kept, text), c.room-len(text)-1
	}
	return kept
}
