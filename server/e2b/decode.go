package e2b

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
)

const maxBody = 4 << 20

// decode takes an empty body for an empty object, and refuses a member that it would not act on.
func decode(body io.Reader, into any) error {
	decoder := json.NewDecoder(body)
	decoder.DisallowUnknownFields()
	err := decoder.Decode(into)
	if err == nil && decoder.More() {
		err = errors.New("it has more than one value")
	}
	if err == nil || isCutOff(err) {
		return err
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return badRequest("%.64q cannot be a JSON %s", wrong.Field, wrong.Value)
	}
	if name, isUnknown := strings.CutPrefix(err.Error(), "json: unknown field "); isUnknown {
		return unsupported(fmt.Sprintf("the field %.80s", name))
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return badRequest("the body is not JSON: %v", err)
}

// An unused member is one that clients send empty, and that this server does nothing with.
type unused struct{ isSet bool }

func (u *unused) UnmarshalJSON(text []byte) error {
	switch strings.Join(strings.Fields(string(text)), "") {
	case "null", "{}", "[]", `""`, "false":
	default:
		u.isSet = true
	}
	return nil
}

func refuseUsed(members map[string]unused) error {
	for name, member := range members {
		if member.isSet {
			return unsupported(name)
		}
	}
	return nil
}
