package e2b

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
)

// maxBody bounds the body of any request but an upload.
const maxBody = 4 << 20

// decode reads a JSON body. An empty body counts as an empty object. A member that the server would not act
// on is refused, so that a client never believes that a setting has taken effect when it has not.
func decode(body io.Reader, into any) error {
	decoder := json.NewDecoder(body)
	decoder.DisallowUnknownFields()
	err := decoder.Decode(into)
	if err == nil && decoder.More() {
		err = errors.New("a second value follows the first")
	}
	if err == nil || isBodyRefused(err) {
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

// An unsupportedField is a member that clients send empty, and that this server cannot act on.
type unsupportedField struct{ isSet bool }

// UnmarshalJSON notes whether the member has anything but an empty value.
func (u *unsupportedField) UnmarshalJSON(text []byte) error {
	switch strings.Join(strings.Fields(string(text)), "") {
	case "null", "{}", "[]", `""`, "false":
	default:
		u.isSet = true
	}
	return nil
}

// refuseIfSet refuses a request in which any of the members is set. The keys say what is not supported.
func refuseIfSet(members map[string]unsupportedField) error {
	for name, member := range members {
		if member.isSet {
			return unsupported(name)
		}
	}
	return nil
}

// onByDefault reads a setting that is on unless the client says otherwise.
func onByDefault(setting *bool) bool { return setting == nil || *setting }
