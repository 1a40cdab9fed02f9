package main

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"unicode/utf8"
)

// exactSuffix ends the name of a member that has the exact bytes of another member, in base64.
const exactSuffix = "Base64"

// marshalExactly is like json.Marshal, except that it loses no byte. JSON can hold only UTF-8. So a member
// whose string, or list of strings, is not UTF-8 has U+FFFD for each invalid byte as usual, and is followed
// by a member with exactSuffix. Such a string in any other place is an error.
func marshalExactly(value any) ([]byte, error) {

	e := exactEncoder{marker: rand.Text()}
	encoded, err := json.Marshal(e.mark(reflect.ValueOf(&value).Elem()).Interface())
	if err != nil {
		return nil, err
	}
	text, exact, err := e.unmark(encoded)
	if err != nil {
		return nil, err
	}
	if exact != nil {
		return nil, fmt.Errorf("%.80s is not UTF-8, and cannot be printed as JSON", text)
	}
	return text, nil
}

// An exactEncoder gets strings that are not UTF-8 through json.Marshal. To mark a string is to replace it with
// the random marker and the string's base64. To unmark is to undo that in the encoded JSON.
type exactEncoder struct{ marker string }

// mark returns a deep copy of v in which each string that is not UTF-8 is marked.
func (e exactEncoder) mark(v reflect.Value) reflect.Value {
	marked := reflect.New(v.Type()).Elem()
	marked.Set(v)
	if !v.IsZero() {
		e.markInPlace(marked)
	}
	return marked
}

// markInPlace marks the strings in v. It changes v itself, but copies whatever v points to.
func (e exactEncoder) markInPlace(v reflect.Value) {
	switch v.Kind() {
	case reflect.String:
		if !utf8.ValidString(v.String()) {
			v.SetString(e.marker + base64.StdEncoding.EncodeToString([]byte(v.String())))
		}
	case reflect.Interface:
		v.Set(e.mark(v.Elem()))
	case reflect.Pointer:
		v.Set(e.mark(v.Elem()).Addr())
	case reflect.Struct:
		for field, value := range v.Fields() {
			isEmbeddedStruct := field.Anonymous && value.Kind() == reflect.Struct
			if (value.CanSet() || isEmbeddedStruct) && !value.IsZero() && field.Tag.Get("json") != "-" {
				e.markInPlace(value)
			}
		}
	case reflect.Slice:
		marked := reflect.MakeSlice(v.Type(), v.Len(), v.Len())
		for i := range v.Len() {
			marked.Index(i).Set(e.mark(v.Index(i)))
		}
		v.Set(marked)
	case reflect.Map:
		marked := reflect.MakeMap(v.Type())
		for key, value := range v.Seq2() {
			marked.SetMapIndex(e.mark(key), e.mark(value))
		}
		v.Set(marked)
	default:
	}
}

// unmark returns encoded without markers. If encoded is a marked string, or a list of strings with a marked
// string in it, exact is the same value in base64.
func (e exactEncoder) unmark(encoded []byte) (text, exact []byte, err error) {
	if !bytes.Contains(encoded, []byte(e.marker)) {
		return encoded, nil, nil
	}
	if encoded[0] == '{' {
		text, err = e.unmarkObject(encoded)
		return text, nil, err
	}
	var one string
	if json.Unmarshal(encoded, &one) == nil {
		return marshalBoth(e.unmarkText(one))
	}
	var list []string
	if json.Unmarshal(encoded, &list) == nil {
		inBase64 := make([][]byte, len(list))
		for i, item := range list {
			list[i], inBase64[i] = e.unmarkText(item)
		}
		return marshalBoth(list, inBase64)
	}
	var items []json.RawMessage
	if err := json.Unmarshal(encoded, &items); err != nil {
		return nil, nil, err
	}
	for i, item := range items {
		if items[i], exact, err = e.unmark(item); err != nil {
			return nil, nil, err
		}
		if exact != nil {
			return nil, nil, fmt.Errorf("%.80s is not UTF-8, and cannot be printed as JSON", items[i])
		}
	}
	text, err = json.Marshal(items)
	return text, nil, err
}

// unmarkText returns the text that was marked, and its bytes, which json.Marshal writes in base64.
func (e exactEncoder) unmarkText(text string) (string, []byte) {
	if inBase64, isMarked := strings.CutPrefix(text, e.marker); isMarked {
		original, _ := base64.StdEncoding.DecodeString(inBase64) // mark wrote it
		text = string(original)
	}
	return text, []byte(text)
}

// marshalBoth encodes two values separately.
func marshalBoth(first, second any) (firstJSON, secondJSON []byte, err error) {
	if firstJSON, err = json.Marshal(first); err != nil {
		return nil, nil, err
	}
	secondJSON, err = json.Marshal(second)
	return firstJSON, secondJSON, err
}

// unmarkObject unmarks each member of an object, in order, and adds the members with exactSuffix.
func (e exactEncoder) unmarkObject(encoded []byte) ([]byte, error) {
	var members [][]byte
	add := func(name string, value []byte) {
		quoted, _ := json.Marshal(name) // a string always encodes
		members = append(members, fmt.Appendf(nil, "%s:%s", quoted, value))
	}
	decoder := json.NewDecoder(bytes.NewReader(encoded))
	if _, err := decoder.Token(); err != nil {
		return nil, err
	}
	for decoder.More() {
		token, err := decoder.Token()
		if err != nil {
			return nil, err
		}
		name, _ := token.(string)
		if original, _ := e.unmarkText(name); original != name {
			return nil, fmt.Errorf("the name %.80q is not UTF-8, and cannot be printed as JSON", original)
		}
		var value json.RawMessage
		if err := decoder.Decode(&value); err != nil {
			return nil, err
		}
		text, exact, err := e.unmark(value)
		if err != nil {
			return nil, err
		}
		add(name, text)
		if exact != nil {
			add(name+exactSuffix, exact)
		}
	}
	return fmt.Appendf(nil, "{%s}", bytes.Join(members, []byte(","))), nil
}
