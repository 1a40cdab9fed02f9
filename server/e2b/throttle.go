package e2b

import (
	"net/http"

	"golang.org/x/time/rate"
)

// A throttle bounds both how many requests come in a second, and how many are in progress.
type throttle struct {
	rate *rate.Limiter
	open chan struct{}
}

func newThrottle(most int) throttle {
	return throttle{rate.NewLimiter(rate.Limit(most), most), make(chan struct{}, most)}
}

var errTooMany = &apiError{Code: http.StatusTooManyRequests, Message: "too many requests", isTemporary: true}

// enter admits a request, or fails at once with errTooMany. The caller must call leave when the request ends.
func (t throttle) enter() (leave func(), _ error) {
	if t.rate.Allow() {
		select {
		case t.open <- struct{}{}:
			return func() { <-t.open }, nil
		default:
		}
	}
	return nil, errTooMany
}
