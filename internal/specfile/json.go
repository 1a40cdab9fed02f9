package specfile

import (
	"bytes"
	"encoding/json"
	"regexp"
	"strconv"
)

// jsonString matches one string of a valid JSON text, with its quotes.
var jsonString = regexp.MustCompile(`"(?:[^"\\]|\\.)*"`)

// jsonAsYAML rewrites what JSON allows and YAML does not: tabs as indentation,
// "\/" and surrogate pairs. Lines keep their numbers, and YAML is left alone.
func jsonAsYAML(data []byte) (_ []byte, err error) {
	if !json.Valid(data) {
		return data, nil
	}
	data = jsonString.ReplaceAllFunc(data, func(quoted []byte) []byte {
		var text string
		if failure := json.Unmarshal(quoted, &text); failure != nil {
			err = failure
		}
		return strconv.AppendQuoteToASCII(nil, text)
	})
	return bytes.ReplaceAll(data, []byte("\t"), []byte(" ")), err
}
