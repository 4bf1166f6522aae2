#include "sockets.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <deque>
#include <map>
#include <stdexcept>

#include "driver.h"

namespace standin {
namespace {

using Clock = std::chrono::steady_clock;

long patience_seconds() { return setting("STANDIN_PATIENCE", 300); }
Clock::time_point new_deadline() { return Clock::now() + std::chrono::seconds(patience_seconds()); }

[[noreturn]] void give_up(const std::string& awaited) {
    throw std::runtime_error("waited " + std::to_string(patience_seconds()) + " s for " + awaited);
}

int checked(int result, const char* call) {
    if (result < 0) throw std::runtime_error(std::string(call) + ": " + strerror(errno));
    return result;
}

bool wait_until_ready(std::vector<pollfd> sockets) {
    for (auto deadline = new_deadline(); Clock::now() < deadline;) {
        auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
        if (poll(sockets.data(), sockets.size(), std::max<int>(left.count(), 0)) > 0) return true;
    }
    return false;
}

// A leading zero puts the name in the abstract namespace, so no file is left behind.
sockaddr_un address_of(const std::string& name, int rank) {
    sockaddr_un address = {AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "standin-%zx-%d",
             std::hash<std::string>()(name), rank);
    return address;
}

int new_socket() { return checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"); }

int connect_to(const std::string& name, int peer) {
    sockaddr_un address = address_of(name, peer);
    int connection = new_socket();
    auto deadline = new_deadline();
    while (connect(connection, reinterpret_cast<sockaddr*>(&address), sizeof address) < 0) {
        if (Clock::now() > deadline) give_up("rank " + std::to_string(peer) + " to open the communicator");
        usleep(10'000);
    }
    return connection;
}

// Moves as much as the socket takes without blocking. Returns whether the transfer is complete.
bool advance(Transfer& transfer) {
    bool broken = false;
    auto moved = [&](ssize_t result) {
        broken |= result == 0 || (result < 0 && errno != EAGAIN && errno != EINTR);
        return std::max<ssize_t>(result, 0);
    };
    auto& [socket, peer, purpose, outgoing, outgoing_bytes, incoming, incoming_bytes, on_done] = transfer;
    if (outgoing_bytes) {
        size_t bytes = moved(send(socket, outgoing, outgoing_bytes, MSG_DONTWAIT | MSG_NOSIGNAL));
        outgoing = static_cast<const char*>(outgoing) + bytes;
        outgoing_bytes -= bytes;
    }
    if (incoming_bytes) {
        size_t bytes = moved(recv(socket, incoming, incoming_bytes, MSG_DONTWAIT));
        incoming = static_cast<char*>(incoming) + bytes;
        incoming_bytes -= bytes;
    }
    if (broken) throw std::runtime_error("rank " + std::to_string(peer) + " has gone, during " + purpose);
    return !outgoing_bytes && !incoming_bytes;
}

}  // namespace

std::vector<std::vector<int>> connect_ranks(const std::string& name, int size, int rank, int lanes) {
    struct Greeting {
        int rank, lane;
    };
    std::vector sockets(size, std::vector(lanes, -1));
    sockaddr_un address = address_of(name, rank);
    int listener = new_socket();
    checked(bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof address), "bind");
    checked(listen(listener, size * lanes), "listen");
    for (int peer = 0; peer < rank; peer++) {
        for (int lane = 0; lane < lanes; lane++) {
            Greeting greeting = {rank, lane};
            sockets[peer][lane] = connect_to(name, peer);
            checked(send(sockets[peer][lane], &greeting, sizeof greeting, MSG_NOSIGNAL), "send");
        }
    }
    for (int missing = (size - 1 - rank) * lanes; missing > 0; missing--) {
        if (!wait_until_ready({{listener, POLLIN}})) give_up("the higher ranks to open the communicator");
        Greeting greeting;
        int connection = checked(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC), "accept");
        exchange({{connection, -1, "the opening of a communicator", nullptr, 0, &greeting, sizeof greeting}});
        sockets.at(greeting.rank).at(greeting.lane) = connection;
    }
    close(listener);
    return sockets;
}

void exchange(std::vector<Transfer> transfers) {
    std::map<int, std::deque<Transfer*>> queues;
    for (Transfer& transfer : transfers) queues[transfer.socket].push_back(&transfer);
    while (true) {
        std::vector<pollfd> blocked;
        for (auto& [socket, queue] : queues) {
            for (; !queue.empty() && advance(*queue.front()); queue.pop_front())
                if (queue.front()->on_done) queue.front()->on_done();
            if (queue.empty()) continue;
            Transfer& next = *queue.front();
            blocked.push_back(
                {socket, short((next.outgoing_bytes ? POLLOUT : 0) | (next.incoming_bytes ? POLLIN : 0))});
        }
        if (blocked.empty()) return;
        if (!wait_until_ready(blocked)) {
            Transfer& stuck = *queues[blocked[0].fd].front();
            give_up("rank " + std::to_string(stuck.peer) + " to match " + stuck.purpose);
        }
    }
}

}  // namespace standin
