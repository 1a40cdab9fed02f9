package e2b

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
)

// items is a list that writeJSON encodes one item at a time, so that its JSON is never in memory whole.
type items []any

// writeJSON sends an answer with a JSON body.
func writeJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	list, isList := body.(items)
	if !isList {
		_ = encode(w, body) // fails only if the client has gone
		return
	}
	fmt.Fprint(w, "[")
	for i, item := range list {
		if i > 0 {
			fmt.Fprint(w, ",")
		}
		if encode(w, item) != nil {
			return
		}
	}
	fmt.Fprintln(w, "]")
}

// encode writes value as JSON.
func encode(w io.Writer, value any) error {
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false) // escaping would let a guest's names grow sixfold
	return encoder.Encode(value)
}
