package e2b

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
)

const pageSize = 100

// queryOf refuses a parameter that it would not act on.
func queryOf(r *http.Request, known ...string) (url.Values, error) {
	query, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return nil, badRequest("the query is malformed: %v", err)
	}
	for name := range query {
		if !slices.Contains(known, name) {
			return nil, unsupported(fmt.Sprintf("the parameter %.64q", name))
		}
	}
	return query, nil
}

// positionOf sorts as its time does. A page's token is one, so it holds when items come and go.
func positionOf(at time.Time, id string) string { return fmt.Sprintf("%020d %s", at.UnixNano(), id) }

// page has the newest first, unless the query says otherwise.
func page[T any](query url.Values, byPosition map[string]T) (reply, error) {
	limit, err := strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(pageSize)))
	last, tokenErr := base64.RawURLEncoding.DecodeString(query.Get("nextToken"))
	direction, isOrder := map[string]int{"": -1, "desc": -1, "asc": 1}[query.Get("order")]
	if err != nil || limit < 1 || tokenErr != nil || !isOrder {
		return reply{}, badRequest("the limit, order or nextToken is malformed")
	}
	answer, found := reply{status: http.StatusOK}, items{}
	inOrder := func(a, b string) int { return direction * strings.Compare(a, b) }
	for _, position := range slices.SortedFunc(maps.Keys(byPosition), inOrder) {
		if len(last) > 0 && inOrder(position, string(last)) <= 0 {
			continue
		}
		if len(found) == limit {
			answer.nextToken = base64.RawURLEncoding.EncodeToString(last)
			break
		}
		found, last = append(found, byPosition[position]), []byte(position)
	}
	answer.body = found
	return answer, nil
}

func (s *Server) list(r *http.Request, t *tenant) (reply, error) {
	return s.listWhere(t, r.URL.Query())
}

// listRunning is the older form, which has no pages.
func (s *Server) listRunning(r *http.Request, t *tenant) (reply, error) {
	query := r.URL.Query()
	query.Set("state", running)
	query.Set("limit", strconv.Itoa(s.opts.Limits.Sandboxes))
	return s.listWhere(t, query)
}

func (s *Server) listWhere(t *tenant, query url.Values) (reply, error) {
	matches, err := filterOf(query)
	if err != nil {
		return reply{}, err
	}
	found := map[string]detail{}
	for _, e := range s.entries() {
		if d := e.detail(); e.tenant == t && matches(d) {
			found[positionOf(d.StartedAt, d.SandboxID)] = d
		}
	}
	return page(query, found)
}

func filterOf(query url.Values) (func(detail) bool, error) {
	states := strings.Split(cmp.Or(strings.Join(query["state"], ","), running+","+paused), ",")
	if slices.ContainsFunc(states, func(state string) bool { return state != running && state != paused }) {
		return nil, badRequest("a state is %s or %s", running, paused)
	}
	var after time.Time
	if text := query.Get("startedAfter"); text != "" && after.UnmarshalText([]byte(text)) != nil {
		return nil, badRequest("startedAfter must be a time, as in RFC 3339")
	}
	wanted, err := metadataOf(query.Get("metadata"))
	if err != nil {
		return nil, badRequest("the metadata is malformed: %v", err)
	}
	return func(d detail) bool {
		for key, value := range wanted {
			if had, ok := d.Metadata[key]; !ok || had != value {
				return false
			}
		}
		template := query.Get("template")
		return slices.Contains(states, d.State) && !d.StartedAt.Before(after) && (template == "" || template == d.TemplateID || template == d.Alias)
	}, nil
}

// metadataOf reads a query whose keys and values were escaped before it was made.
func metadataOf(text string) (map[string]string, error) {
	pairs, err := url.ParseQuery(text)
	wanted := map[string]string{}
	for escaped := range pairs {
		key, keyErr := url.PathUnescape(escaped)
		value, valueErr := url.PathUnescape(pairs.Get(escaped))
		wanted[key], err = value, cmp.Or(err, keyErr, valueErr)
	}
	return wanted, err
}
