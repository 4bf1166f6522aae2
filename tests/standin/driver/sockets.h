// Moves bytes between the processes of one machine. Failures are thrown as std::runtime_error.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace standin {

// Returns `lanes` connected sockets per peer, indexed [peer][lane]. All ranks call it with the same name.
std::vector<std::vector<int>> connect_ranks(const std::string& name, int size, int rank, int lanes);

struct Transfer {
    int socket;
    int peer;
    std::string purpose;  // for error messages
    const void* outgoing;
    size_t outgoing_bytes;
    void* incoming;
    size_t incoming_bytes;
    std::function<void()> on_done;
};

// Transfers on one socket happen in order. Those on different sockets do not wait for each other.
void exchange(std::vector<Transfer> transfers);

}  // namespace standin
